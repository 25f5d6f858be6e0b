"""What both runners share: requests, their admission and their queues, and shutting down.

A model's threads are started as it loads. Their names start with `ct2stream-`:

    prompts      Tokenizes short prompts.
    batches      Tokenizes batches, documents, long prompts and those of `prefill`.
    grammars     Prepares requests whose grammar is cached.
    compiler     Compiles new grammars.
    validator    Validates replies, with pydantic or against a loosened schema.
    finalizers   Ends what the garbage collector has found dropped.
    runner       Owns the waiting line and the prefix cache. Others only post to it.
    call         The batched runner has one for each worker, to make a call and wait for its end.

CTranslate2's own workers run the callback: rules, decoding, and writing to the queues. A request's
lock orders its tokens against a cancel; readers take no lock.
"""
