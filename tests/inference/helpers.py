"""A chat template, and transformers' answers to compare ours with."""

import torch

from tests.interop.helpers import their_model, transformers

TEMPLATE = "{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a{% endif %}"


def their_answers(folder, texts, *opening, most=8):
    model, tokenizer = their_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    messages = [*opening]
    for text in texts:
        messages.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        new = model.generate(torch.tensor([ids]), max_new_tokens=most, do_sample=False)[
            0, len(ids) :
        ]
        messages.append({"role": "assistant", "content": tokenizer.decode(new, True)})
        yield messages[-1]["content"]
