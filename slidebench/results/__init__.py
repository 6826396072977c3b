"""What a run stores: the record's schema, the predictions, and their folders."""
