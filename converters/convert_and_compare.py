"""Convert a Hub model, stream a reply from it, and compare that reply with transformers."""

import argparse
import importlib.util
import statistics

import transformers

import ct2stream


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The three longest rivers in the world are")
    parser.add_argument("--quantization", help="default: int8, unless it loses too much")
    parser.add_argument("--output", help="the folder to write (default: the cache)")
    args = parser.parse_args()

    folder = ct2stream.convert_model(args.model, args.output, quantization=args.quantization)
    print(f"The model is in {folder}\n")
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(args.prompt)
    with ct2stream.load_sync(folder) as model:
        stream = model.generate(prompt, max_tokens=48, temperature=0, logprobs=True)
        print(args.prompt, end="")
        for text in stream:
            print(text, end="", flush=True)
        result = stream.result()

    if importlib.util.find_spec("torch") is None:
        print("\n\nTo compare it with transformers too, run: pip install torch")
        return
    from compare import logprob_errors, reference

    errors = logprob_errors(reference(args.model), prompt, result)
    print(f"\n\nLog-prob error: mean {statistics.mean(errors):.4f}, largest {max(errors):.4f}")


if __name__ == "__main__":
    try:
        main()
    except (ct2stream.Error, ValueError) as error:
        raise SystemExit(error) from None
