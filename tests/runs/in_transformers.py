"""Runs exports in a process without pe_jax or JAX. In each folder, it reads inputs.npz and writes logits.npz.

Each array that it writes is the logits of the same document, reached in another way.
"""

import sys


def in_parts(model, sizes, ids, mask=None, positions=None):
    cache, parts, start = None, [], 0
    for size in sizes:
        new, start = slice(start, start + size), start + size
        placed = (None, None) if mask is None else (mask[:, :start], positions[:, new])
        output = model(ids[:, new], *placed, cache)
        cache, parts = output.cache, [*parts, output.logits]
    for layer, block in zip(cache.layers, model.model.layers, strict=True):
        assert layer.keys.shape[2] == min(start, block.self_attn.window or start)
    return torch.cat(parts, 1)


def ways(model, inputs):
    document, ids, segments, positions = (
        torch.tensor(inputs[name]).long() for name in ("document", "ids", "segments", "positions")
    )
    mask, is_document = (segments != 0).long(), segments == 2
    yield "whole", model(document).logits
    yield "cached", in_parts(model, [7, 3, 1, 1, 1, 20, 1], document)
    for name, logits in [
        ("padded and packed", model(ids, mask, positions).logits),
        ("padded, packed and cached", in_parts(model, [5, 1, 9, 1, 1, 7], ids, mask, positions)),
    ]:
        yield name, logits[is_document].unflatten(0, (len(ids), -1))
    if inputs["shift"]:
        yield (
            "shifted",
            model(document, position_ids=torch.arange(document.shape[1]) + int(inputs["shift"])).logits,
        )
    model.set_attn_implementation("eager")
    yield "eager", model(document[:, :20]).logits
    model.set_attn_implementation("sdpa")


def check_generation(model, document):
    prompts = {
        "input_ids": document[0, :16].view(2, 8),
        "attention_mask": torch.arange(8) >= torch.tensor([[0], [3]]),
    }
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    beams = [model.generate(**prompts, **options, num_beams=3, use_cache=x) for x in (True, False)]
    assert torch.equal(*beams)
    if not any(block.self_attn.hooks.carry for block in model.model.layers):
        prompt = document[:, :4].repeat(1, 3)
        assisted = model.generate(prompt, **options, prompt_lookup_num_tokens=3)
        assert torch.equal(assisted, model.generate(prompt, **options))


def gradients(model, document):
    model.zero_grad()
    with torch.enable_grad():
        model.train()(document, labels=document).loss.backward()
    return {name: x.grad for name, x in model.eval().named_parameters() if x.grad is not None}


def check_training(model, document):
    plain, calls = gradients(model, document), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradients(model, document), plain)
    assert len(calls) == 2
    return plain


if __name__ == "__main__":
    sys.modules.update(pe_jax=None, jax=None)
    import numpy as np
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for folder in sys.argv[1:]:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, report = load(folder, trust_remote_code=True, output_loading_info=True)
        assert not any(report.values()), (folder, report)
        sys.modules[type(model).__module__].QUERIES_AT_ONCE = 17
        inputs = np.load(f"{folder}/inputs.npz")
        np.savez(f"{folder}/logits.npz", **dict(ways(model, inputs)))
        document = torch.tensor(inputs["document"][:, :20]).long()
        check_generation(model, document)
        np.savez(f"{folder}/gradients.npz", **check_training(model, document))

        narrow = load(folder, trust_remote_code=True, dtype=torch.bfloat16)
        assert all(x.dtype == torch.float32 for name, x in narrow.named_parameters() if "encoding_" in name)
        assert narrow(document).logits.isfinite().all()
