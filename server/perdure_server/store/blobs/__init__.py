"""The blob store, which holds the parts of blobs outside the database."""
