"""Just enough of OpenAI's API over OpenVINO GenAI's continuous batching, for the benchmark.

It needs openvino-genai, starlette, uvicorn and tokenizers before 1.0, and nothing of ct2stream.
"""

import argparse
import asyncio
import itertools
import json
import queue
import threading

import numpy as np
import openvino
import openvino_genai as genai
import tokenizers
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

parser = argparse.ArgumentParser()
parser.add_argument("weights")
parser.add_argument("tokenizer")
for flag in ("--threads", "--port"):
    parser.add_argument(flag, type=int)
parser.add_argument("--host")
args = parser.parse_args()

scheduling = genai.SchedulerConfig()
scheduling.enable_prefix_caching, scheduling.cache_size = True, 2  # GB
pipeline = genai.ContinuousBatchingPipeline(
    args.weights, scheduling, "CPU", {"INFERENCE_NUM_THREADS": args.threads}
)
tokenizer = pipeline.get_tokenizer()
# Its own detokenizer is a model too, which would take much of the pipeline's time.
detokenizer = tokenizers.Tokenizer.from_file(args.tokenizer)
arrivals: queue.SimpleQueue = queue.SimpleQueue()


def drive() -> None:
    running, numbers = {}, itertools.count()
    while True:
        while not running or not arrivals.empty():
            body, send = arrivals.get()
            config = genai.GenerationConfig()
            config.max_new_tokens = config.min_new_tokens = body["max_tokens"]
            config.apply_chat_template = False
            if body["temperature"]:
                config.do_sample = True
                for name in ("temperature", "top_k", "top_p"):
                    setattr(config, name, body[name])
            if "prompt" in body:
                prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
            else:
                prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)
            running[pipeline.add_request(next(numbers), prompt, config)] = send
        pipeline.step()
        for handle, send in list(running.items()):
            while handle.can_read():
                for output in handle.read().values():
                    send(output.generated_ids)
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                del running[handle]
                send(None)


async def complete(request: Request) -> Response:
    loop, steps = asyncio.get_running_loop(), asyncio.Queue()
    body = await request.json()
    arrivals.put((body, lambda ids: loop.call_soon_threadsafe(steps.put_nowait, ids)))

    async def events():
        count = 0
        while (ids := await steps.get()) is not None:
            count += len(ids)
            delta = {"content": detokenizer.decode(ids, skip_special_tokens=False)}
            yield f"data: {json.dumps({'choices': [{'delta': delta}], 'tokens': len(ids)})}\n\n"
        yield f"data: {json.dumps({'choices': [], 'usage': {'completion_tokens': count}})}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def score(request: Request) -> Response:
    """The log-prob of each token. No other request may be running."""
    config = genai.GenerationConfig()
    config.echo, config.max_new_tokens = True, 0
    handle = pipeline.add_request(0, openvino.Tensor(np.array([await request.json()])), config)
    while pipeline.has_non_finished_requests():
        pipeline.step()
    return JSONResponse(handle.read_all()[0].generated_log_probs)


threading.Thread(target=drive, daemon=True).start()
routes = [
    Route("/health", lambda _: Response()),
    Route("/v1/chat/completions", complete, methods=["POST"]),
    Route("/score", score, methods=["POST"]),
    Route("/v1/completions", complete, methods=["POST"]),
]
uvicorn.run(Starlette(routes=routes), host=args.host, port=args.port, log_level="warning")
