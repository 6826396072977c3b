"""This package finds slides (`discover`), opens them (`formats`), detects their tissue (`tissue`)
or reads the user's `masks`, and cuts them into `tiles`."""
