"""The accelerator, which replaces a few of CTranslate2's functions on ct2stream's own workers."""
