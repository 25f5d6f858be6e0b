"""What the recipes share: how far a converted model is from transformers."""

from pathlib import Path

import torch
import transformers

import ct2stream


def logprob_errors(source: str | Path, prompt: list[int], result: ct2stream.Result) -> list[float]:
    """For each token of a reply, how far its log-prob is from that of transformers in float32."""
    config = transformers.AutoConfig.from_pretrained(source)
    reply = torch.tensor([result.token_ids])
    with torch.inference_mode():
        if config.is_encoder_decoder:
            model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32)
            generation = model.generation_config
            first = generation.decoder_start_token_id
            start = [generation.bos_token_id if first is None else first]
            start.append(generation.forced_bos_token_id)
            start = torch.tensor([[token for token in start if token is not None]])
            target = torch.cat([start, reply], 1)
            logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=target).logits
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            logits = model(input_ids=torch.cat([torch.tensor([prompt]), reply], 1)).logits
    logprobs = logits[0, -reply.shape[1] - 1 : -1].log_softmax(-1)
    expected = logprobs.gather(1, reply.T)[:, 0].tolist()
    return [abs(a - b) for a, b in zip(expected, result.logprobs, strict=True)]
