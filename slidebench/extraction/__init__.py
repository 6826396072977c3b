"""From slides to cached tile features: reader processes, and the tile model on its device."""
