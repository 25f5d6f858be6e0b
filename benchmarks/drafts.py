"""Replies with drafts and without, over HTTP.

python -m benchmarks.drafts [--small] [--only model] [--llama-server PATH]
"""

import argparse
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import httpx

from benchmarks import contenders
from benchmarks.common import LARGE, SMALL, prose
from benchmarks.results import print_table

ESSAY = (
    "Write a long and detailed essay about the history of the bicycle, from the first wooden "
    "running machines to the electric bicycles of the present day, for young readers."
)
USELESS = "Preheat the oven, whisk two eggs with sugar, and fold in the flour. " * 8
CHATS = ["Why is the sky blue?", "Give me three tips for a job interview.", "What is a hash table?"]
CODE = '''def summarize(orders, tax_rate):
    """Return the number of orders, their total and the largest one."""
    total = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"] * (1 + tax_rate)
        total += amount
        if largest is None or amount > largest:
            largest = amount
    return {"count": len(orders), "total": round(total, 2), "largest": largest}
'''
TEXT = (
    "The town libary opens at nine on weekdays and at ten on Saturdays. Members may borrow up to "
    "twelve books at a time, and keep them for three weeks. A book that nobody else has asked for "
    "can be renewed twice, in person or by telephone. The reading room on the first floor is kept "
    "quiet, while the children's corner downstairs holds a story hour every Wednesday afternoon. "
    "Visitors who are not members are welcome to read the newspapers and to use the computers."
)
EDITS = {
    "rename a function": (
        f"```python\n{CODE}```\nRename this function to report. Show the whole code.",
        f"```python\n{CODE}```",
    ),
    "fix a spelling": (f"Copy this text exactly, but correct its spelling:\n\n{TEXT}", TEXT),
}


TASKS = [
    "Write a Python function that merges two sorted lists.",
    "Write a Python class for a queue of limited size.",
    "Write a JavaScript function that counts the words in a text.",
]
TOPICS = """tides volcanoes chess coffee vaccines jazz bridges bees inflation comets paper sleep
glaciers radio olives maps""".split()
# It is tried with its default length of draft, and with longer ones that end when they are unsure.
LLAMA_DRAFTS = ("", "--spec-draft-n-max 8 --spec-draft-p-min 0.6")
FLAGS = {
    "none": "--no-speculate",
    "lookup": "",
    "prediction": "",
    "draft_model": f"--draft-model {SMALL}",
}


class Case(NamedTuple):
    name: str
    way: str  # the server that has the drafts
    rounds: list[list[dict]]  # the requests of a round come at once


def request(question: str, context: str = "", **options: object) -> dict:
    messages = [{"role": "system", "content": context}] if context else []
    messages.append({"role": "user", "content": question})
    return {"messages": messages, "temperature": 0, "max_tokens": 128, **options}


def lone(questions: list[str], **options: object) -> list[list[dict]]:
    return [[request(question, **options)] for question in questions]


def crowd(users: int) -> list[list[dict]]:
    wordings = ("Tell me about {}.", "What should a child know about {}?", "Write a page on {}.")
    return [[request(w.format(t), max_tokens=64) for t in TOPICS[:users]] for w in wordings]


def cases() -> dict[str, list[Case]]:
    # Top-k and min-p are given, since llama-server has defaults of its own.
    sampled = lone(CHATS + TASKS, temperature=0.7, seed=1, top_k=50, top_p=1, min_p=0)
    greedy = {"Chat": lone(CHATS), "Code": lone(TASKS)}
    crowds = {f"{users} users": crowd(users) for users in (4, 16)}
    context = prose()[:9000]
    edits = [[request(question, context, max_tokens=200)] for question, _ in EDITS.values()]
    predicted = [
        [edit | {"prediction": original}]
        for (edit,), (_, original) in zip(edits, EDITS.values(), strict=True)
    ]
    return {
        "model": [
            Case(name, "draft_model", rounds)
            for name, rounds in (greedy | {"Both, at temperature 0.7": sampled}).items()
        ],
        "lookup": [Case(name, "lookup", 2 * rounds) for name, rounds in greedy.items()],
        "prediction": [
            Case("Edits after 2,000 tokens", "prediction", predicted),
            Case("Chat, with a useless one", "prediction", lone(CHATS, prediction=USELESS)),
        ],
        "crowd": [
            Case(name, way, rounds)
            for name, rounds in crowds.items()
            for way in ("lookup", "draft_model")
        ],
    }


def ask(server: contenders.Server, requests: list[dict]) -> tuple[float, list[dict]]:
    def post(body: dict) -> dict:
        url = f"{server.url}/v1/chat/completions"
        return httpx.post(url, json=body, timeout=None, verify=server.tls).raise_for_status().json()

    time.sleep(0.2)  # the last contender's threads spin for a while after it ends
    start = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(post, requests))
    return time.perf_counter() - start, replies


def timed(
    server: contenders.Server, requests: list[dict], drafts: bool
) -> tuple[float, list[dict]]:
    """Only a context is cached, as it would be after earlier turns."""
    if not drafts:
        requests = [{k: v for k, v in body.items() if k != "prediction"} for body in requests]
    *context, _ = requests[0]["messages"]
    if isinstance(server, contenders.OursOverHttp) and not context:
        requests = [body | {"cache_salt": str(time.time())} for body in requests]
    # A server that has been idle for long is slow at first.
    ask(server, [request("Hello.", context[0]["content"] if context else "", max_tokens=4)])
    return ask(server, requests)


def compare(case: Case, plain: contenders.Server, *tunings: contenders.Server) -> list[object]:
    """The servers take turns at going first. Of those with drafts, the fastest counts."""
    servers = [plain, *tunings]
    seconds, replies = dict.fromkeys(servers, 0.0), {server: [] for server in servers}
    for index, requests in enumerate(case.rounds):
        for server in reversed(servers) if index % 2 else servers:
            taken, answered = timed(server, requests, drafts=server is not plain)
            seconds[server] += taken
            replies[server] += answered

    def rate(server: contenders.Server) -> float:
        return (
            sum(reply["usage"]["completion_tokens"] for reply in replies[server]) / seconds[server]
        )

    best = max(tunings, key=rate)
    pairs = zip(replies[plain], replies[best], strict=True)
    same = [a["choices"][0]["message"] == b["choices"][0]["message"] for a, b in pairs]
    row = [case.name, case.way, rate(plain), rate(best), rate(best) / rate(plain)]
    print(row := [*row, f"{sum(same)} of {len(same)}"], flush=True)
    return row


def ready(stack: ExitStack, server: contenders.Server) -> contenders.Server:
    stack.callback(server.stop)
    ask(server, [request("Hello.", max_tokens=8)])
    return server


def compare_llama(program: str) -> list[list[object]]:
    command, room = f"{shlex.quote(program)} -fa on -kvu", contenders.Room(1, 1024, 1024)
    drafting = f"{command} --spec-type draft-simple -md {contenders.gguf_weights(SMALL)}"
    commands = [command, *(f"{drafting} {flags}" for flags in LLAMA_DRAFTS)]
    with ExitStack() as stack:
        servers = [ready(stack, contenders.LlamaServer(c, LARGE, room=room)) for c in commands]
        way = "llama-server Q8_0's, from that model"
        return [compare(case._replace(way=way), *servers) for case in cases()["model"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help=f"run {SMALL}, with no draft model")
    parser.add_argument("--only", nargs="*", choices=list(cases()), default=list(cases()))
    parser.add_argument("--llama-server", metavar="PATH")
    args = parser.parse_args()
    model = SMALL if args.small else LARGE
    header = ["Case", "Drafts", "Tokens/s without", "With", "Ratio", "Same replies"]
    for part in args.only:
        with ExitStack() as stack:
            chosen = [c for c in cases()[part] if not (args.small and c.way == "draft_model")]
            servers = {
                flags: ready(stack, contenders.OursOverHttp(model, flags=flags))
                for flags in {FLAGS["none"], *(FLAGS[case.way] for case in chosen)}
            }
            rows = [compare(c, servers[FLAGS["none"]], servers[FLAGS[c.way]]) for c in chosen]
        print_table(header, rows, f"drafts {part}" + (" small" if args.small else ""))
    if args.llama_server:
        print_table(header, compare_llama(args.llama_server), "drafts llama-server")


if __name__ == "__main__":
    main()
