"""A chat template, a task of each kind, and transformers' answers to compare ours with."""

import torch

from tests.interop.helpers import their_model, transformers

TEMPLATE = "{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a{% endif %}"
CHOICE = {"doc_to_text": "{{start}}", "doc_to_choice": "choices", "doc_to_target": "label"}
TASKS = {
    "choice": {"output_type": "multiple_choice", **CHOICE},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    "ending": {"output_type": "loglikelihood", "doc_to_text": "{{maybe}}", "doc_to_target": " the"},
    "writing": {
        "output_type": "generate_until", "doc_to_text": "start", "doc_to_target": "start",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6}, "gen_prefix": "So",
    },
}  # fmt: skip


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
