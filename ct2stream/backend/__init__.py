"""The only code that generates with CTranslate2."""
