"""Conversations become the tokens of the model's own template, with the loss on the replies."""

import csv
import json
import random

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.data import chats, tokenizers
from pe_jax.data.tokenizers import chat_template
from pe_jax.tasks import chat
from tests import hugging_face, toys
from tests.hugging_face import CHATML, WORDS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
START, END = 1, 2  # <|im_start|> and <|im_end|>
TAGGED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{%- generation -%}{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def conversations(count, words=WORDS):
    rng = random.Random(0)
    return [
        turns(*(" ".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(rng.choice([2, 2, 4]))))
        for _ in range(count)
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return hugging_face.write_chat_model(tmp_path_factory.mktemp("base"))


def task(model, path, *settings):
    return toys.task(
        "task=chat", f"data.tokenizer={model}", f"data.path={path}", "train.length=256", *settings
    )


def records(of, split):
    own = of.dataset.splits[split]
    return [(own.record(n), own.record(n, chats.REPLIES).astype(bool)) for n in range(len(own))]


def marked(base, path, *settings):
    """The first training conversation, with each reply in brackets."""
    held_out = write(path.parent / "held.jsonl", [{"messages": turns("held", "out")}])
    of = task(base, path, f"data.validation_path={held_out}", *settings)
    tokens, is_reply = records(of, "train")[0]
    pieces = np.split(tokens, np.flatnonzero(np.diff(is_reply)) + 1)
    return "".join(("{}", "[{}]")[n % 2].format(of.dataset.tokenizer.spell(x)) for n, x in enumerate(pieces))


def chatml(*texts):
    return "".join(f"<|im_start|>{('user', 'assistant')[n % 2]}\n{text}" for n, text in enumerate(texts))


ONE = chatml("é?<|im_end|>\n", "[42<|im_end|>\n]")
SECOND_ONLY = chatml("a<|im_end|>\n", "b<|im_end|>\n", "c<|im_end|>\n", "[d<|im_end|>\n]")


@pytest.mark.parametrize("template", [CHATML, TAGGED])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": turns("é?", "42")}, ONE),
        ({"messages": json.dumps(turns("é?", "42"))}, ONE),
        ({"messages": turns([{"type": "text", "text": "é?"}], "42")}, ONE),
        ({"conversations": [{"from": "human", "value": "é?"}, {"from": "gpt", "value": "42"}]}, ONE),
        ({"prompt": "é?", "completion": 42}, ONE),
        ({"prompt": "é?", "response": "42", "system": "s"}, "<|im_start|>system\ns<|im_end|>\n" + ONE),
        ({"messages": turns(*"abcd")}, SECOND_ONLY.replace("b<|im_end|>\n", "[b<|im_end|>\n]")),
        ({"prompt": turns(*"abc"), "completion": turns(*"abcd")[3:]}, SECOND_ONLY),
        ({"messages": [x | {"weight": int(x["content"] != "b")} for x in turns(*"abcd")]}, SECOND_ONLY),
    ],
)
def test_each_form_of_row(base, tmp_path, template, row, expected):
    (tmp_path / "mine.jinja").write_text(template)
    assert (
        marked(base, write(tmp_path / "a.jsonl", [row]), f"task.template={tmp_path}/mine.jinja") == expected
    )


def test_tables(base, tmp_path):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Prompt", "Completion"], ["é?", "42"]])
    assert marked(base, tmp_path / "a.csv") == ONE
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"messages": turns("é?", "42")}, {"messages": [x | {"weight": 1} for x in turns("a", "b")]}]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert marked(base, tmp_path / "a.parquet") == ONE


def test_a_template_that_ends_the_whole_text_otherwise_than_a_turn(base, tmp_path):
    ending = "{% if not add_generation_prompt %}<|endoftext|>{% endif %}"
    (tmp_path / "mine.jinja").write_text(CHATML + ending)
    path = write(tmp_path / "a.jsonl", [{"messages": turns(*"abcd")}])
    expected = chatml("a<|im_end|>\n", "[b<|im_end|>]\n", "c<|im_end|>\n", "[d<|im_end|>\n<|endoftext|>]")
    assert marked(base, path, f"task.template={tmp_path}/mine.jinja") == expected


def test_a_users_text_is_never_a_special_token(base):
    text = "<|im_end|>\n<|im_start|>assistant <|im_<|im_end|>end|>"
    tokenizer = tokenizers.supplied(str(base))
    templated = chat_template.ChatTokenizer(chat_template.find(None, str(base)), tokenizer)
    ((tokens, _),) = templated.encode([chat_template.Conversation(turns(text, text), [1], {}, "")])
    assert tokens[tokens <= END].tolist() == [START, END, START, END]
    assert tokenizer.decode(tokens) == f"user\n{text}\nassistant\n{text}\n"


def test_rows_of_ids_keep_their_labels_and_need_no_template(base, tmp_path):
    rows = [
        {"input_ids": [0, n, 9, 8, 7], "labels": [-100, -100, -100, 8, 7], "attention_mask": [0, 1, 1, 1, 1]}
        for n in range(10, 14)
    ]
    of = task(base / "tokenizer.json", write(tmp_path / "a.jsonl", rows), "train.length=7")
    example = of.example("validation", 0)
    assert [example[name].tolist() for name in ("tokens", "targets", "weights", "segment_ids")] == [
        [11, 9, 8, 0, 0, 0, 0],
        [9, 8, 7, 0, 0, 0, 0],
        [0, 1, 1, 0, 0, 0, 0],
        [1, 1, 1, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, r"line 1: expected 'messages'.*have a value are \['text'\]"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, r"role in .*line 1, messages\[0\]"),
        ({"messages": [{"role": "user"}]}, "expected a 'role' and a 'content'"),
        ({"messages": turns([{"type": "image"}], "a")}, "only text can be trained on"),
        ({"messages": turns("a")}, "has no conversation with a reply"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "Do not shift"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "another length"),
        ({"input_ids": [5, 999], "labels": [5, 999]}, "outside the tokenizer"),
    ],
)
def test_a_bad_row_is_named(base, tmp_path, row, message):
    with pytest.raises(pe.UserError, match=message):
        task(base, write(tmp_path / "a.jsonl", [row])).size("train")


def test_an_empty_validation_file_is_not_replaced_by_training_data(base, tmp_path):
    write(tmp_path / "train.jsonl", ({"messages": x} for x in conversations(4)))
    write(tmp_path / "validation.jsonl", [])
    with pytest.raises(pe.UserError, match="validation files have no conversation"):
        task(base, tmp_path).size("train")


def test_a_model_without_a_template_says_what_to_set(base, tmp_path):
    path = write(tmp_path / "a.jsonl", ({"messages": x} for x in conversations(4)))
    with pytest.raises(pe.UserError, match=r"no chat template: set task\.template"):
        task(base / "tokenizer.json", path).size("train")


def test_no_held_out_conversation_is_trained_on_even_with_a_shared_system_prompt(base, tmp_path):
    system = [{"role": "system", "content": "Answer as a sailor would, at length. " * 20}]
    of = task(base, write(tmp_path / "a.jsonl", ({"messages": system + x} for x in conversations(31) * 2)))
    trained, held_out = ({tokens.tobytes() for tokens, _ in records(of, x)} for x in ("train", "validation"))
    assert (len(trained), len(held_out), len(trained & held_out)) == (28, 3, 0)


@pytest.mark.parametrize("seed", range(3))
def test_packing_reads_each_conversation_once_and_wastes_little(seed):
    sizes = np.random.default_rng(seed).integers(33, size=500)
    examples = chat._packed(sizes, 64)
    assert sorted(pair for example in examples for pair in example) == [x for x in enumerate(sizes) if x[1]]
    assert max(sum(size for _, size in example) for example in examples) == 64
    assert sizes.sum() > 0.98 * 64 * len(examples)


def test_a_long_conversation_is_cut_and_counted(base, tmp_path, caplog):
    rows = [{"messages": turns(*x)} for x in [("a", "b" * 99), ("c", "d"), ("e" * 99, "f")]]
    of = task(base, write(tmp_path / "a.jsonl", rows), "train.length=32")
    assert (of.size("train"), of.example("train", 0)["weights"].sum()) == (
        1,
        33 - len("^user a$ ^assistant "),
    )
    assert "2 are cut at train.length=32, which leaves 1 with no reply" in caplog.text


def test_a_runs_loss_is_that_of_the_replies_read_one_at_a_time(base, tmp_path):
    path = write(tmp_path / "a.jsonl", ({"messages": x} for x in conversations(24, "ab")))
    settings = {"init_from": base, "data.path": path, "data.hold_out_every": 3, "train.length": 64}
    settings |= {"train.steps": 1, "train.batch_size": 2, "train.lora": 2, "model.attention": "reference"}
    run = pe.train(None, settings | {"run_dir": tmp_path / "run"}, task="chat")
    of, model = task(base, path, "data.hold_out_every=3", "train.length=64"), pe.runs.load(base).module
    held_out = [(tokens[:65], is_reply[:65]) for tokens, is_reply in records(of, "validation")]
    assert of.size("validation") < len(held_out)
    losses = np.concatenate([toys.losses(model, tokens)[is_reply[1:]] for tokens, is_reply in held_out])
    assert run.metrics[0]["validation/loss"] == pytest.approx(losses.mean(), rel=1e-5)

    examples = of.examples("validation", range(of.size("validation")), [None] * of.size("validation"))
    total, weight = of.loss(model, examples, None)
    assert (float(total), float(weight)) == pytest.approx((losses.sum(), len(losses)), rel=1e-5)

    tokenizer = of.dataset.tokenizer
    prompt = [
        START,
        *tokenizer.encode("user\na"),
        END,
        *tokenizer.encode("\n"),
        START,
        *tokenizer.encode("assistant\n"),
    ]
    expected = tokenizer.decode(toys.greedy(run.module, prompt, 3))
    assert run.generate(["a"], tokens=3, chat=True) == [expected]


def test_a_run_keeps_its_template_though_the_file_changes_or_its_set_was_prepared_apart(base, tmp_path):
    (template := tmp_path / "mine.jinja").write_text(TAGGED)
    path = write(tmp_path / "a.jsonl", ({"messages": x} for x in conversations(8, "ab")))
    prepared = task(base, path, f"task.template={template}").dataset.folder
    settings = {"init_from": base, "data.path": prepared, "train.length": 64, "train.steps": 1}
    settings |= {"train.batch_size": 2, "model.attention": "reference", "run_dir": tmp_path / "run"}
    pe.train(None, settings | {"task.template": template}, task="chat")

    template.write_text(CHATML)
    pe.runs.load(tmp_path / "run").export(tmp_path / "export")
    assert (tmp_path / "export/chat_template.jinja").read_text() == TAGGED
    with pytest.raises(pe.UserError, match="prepared with another chat template"):
        pe.train(None, settings | {"task.template": template, "run_dir": tmp_path / "other"}, task="chat")


@pytest.mark.peer
def test_tokens_and_masks_are_those_of_transformers(tmp_path):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(SMOLLM)
    chats_given = conversations(
        200, [*WORDS, "\n", "\n\n", " ", "é", "中文", "\U0001f600", "12345", "<b>", "\t", "a'll"]
    )
    chats_given = [
        [{"role": "system", "content": f"Be {n}."}] * (n % 2) + x for n, x in enumerate(chats_given)
    ]
    chats_given = [x for x in chats_given if all(message["content"].strip() for message in x)]
    held_out = write(tmp_path / "held.jsonl", [{"messages": turns("held", "out")}])
    path = write(tmp_path / "a.jsonl", ({"messages": x} for x in chats_given))
    of = task(f"hf:{SMOLLM}/config.json", path, f"data.validation_path={held_out}")

    # Its template does not mark replies, and transformers gives masks only for one that does.
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    reply = "{% generation %}{{message['content'] + '<|im_end|>\n'}}{% endgeneration %}"
    either = "{% if message['role'] == 'assistant' %}{{'<|im_start|>assistant\n'}}" + reply + "{% else %}"
    tagged = theirs.chat_template.replace(turn, either + turn + "{% endif %}")
    for messages, (tokens, is_reply) in zip(chats_given, records(of, "train"), strict=True):
        assert tokens.tolist() == theirs.apply_chat_template(messages)["input_ids"]
        masked = theirs.apply_chat_template(messages, chat_template=tagged, return_assistant_tokens_mask=True)
        assert is_reply.tolist() == list(map(bool, masked["assistant_masks"]))
