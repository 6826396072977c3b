"""This package gives tile features, extracted or imported, and the embeddings made from them."""
