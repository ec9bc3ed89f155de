"""The dashboard's request handlers, with a module for each page or group of related pages."""
