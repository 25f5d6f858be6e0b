"""The code that both runners share: requests, their queues, admission and shutdown.

A model's threads are started as it loads. Their names start with `ct2stream-`:

    prompts      Tokenizes short prompts.
    batches      Tokenizes batches, documents, long prompts and those of `prefill`.
    grammars     Prepares requests whose grammar is already compiled.
    compiler     Compiles new grammars.
    validator    Validates replies with pydantic or where a grammar enforces only part of a schema.
    finalizers   Cancels streams, and closes the model, once they are garbage collected.
    runner       Owns the waiting queue and the prefix cache. Other threads post functions to it.
    call         Makes a call and waits for its end. The batched runner has one for each worker.

CTranslate2's own worker threads run the callback, which samples, decodes and writes to the output
queues. A request's lock keeps a token from being added during a cancel. Readers take no lock.
"""
