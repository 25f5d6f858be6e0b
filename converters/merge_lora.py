"""Merge a PEFT LoRA adapter into its base model, and convert the result."""

import argparse
import tempfile

import peft
import torch
import transformers

import ct2stream


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", help="a Hub id or a folder")
    parser.add_argument("output", help="the folder to write")
    parser.add_argument("--base", help="the base model (default: the one that the adapter names)")
    parser.add_argument("--quantization", help="default: int8, unless it loses too much")
    parser.add_argument("--force", action="store_true", help="replace a converted model")
    args = parser.parse_args()

    base = args.base or peft.PeftConfig.from_pretrained(args.adapter).base_model_name_or_path
    if transformers.AutoConfig.from_pretrained(base).is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    else:
        kind = transformers.AutoModelForCausalLM
    # An adapter's change is small, and much of it would be rounded away in bfloat16.
    model = kind.from_pretrained(base, dtype=torch.float32)
    # An adapter that was trained with new tokens or a new template carries its own tokenizer.
    own = transformers.utils.has_file(args.adapter, "tokenizer_config.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.adapter if own else base)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    merged = peft.PeftModel.from_pretrained(model, args.adapter).merge_and_unload()

    with tempfile.TemporaryDirectory() as folder:
        merged.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        del model, merged
        options = {"quantization": args.quantization, "force": args.force}
        print(ct2stream.convert_model(folder, args.output, **options))


if __name__ == "__main__":
    try:
        main()
    except (ct2stream.Error, ValueError, OSError) as error:
        raise SystemExit(error) from None
