"""LoRA starts from its base, trains and stores only what it should, and opens as one plain model."""

import json
import shutil

import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax import storage
from pe_jax.config import loading
from pe_jax.models import weights
from pe_jax.runs import checkpoints
from pe_jax.training import stages, warm_start
from pe_jax.training.trainer import Trainer
from tests import hugging_face, processes, toys

TOKENS = np.random.default_rng(0).integers(259, size=(2, 11))
PHASE = "body.stacks.0.attention.encoding.phase"
SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return hugging_face.write_chat_model(tmp_path_factory.mktemp("base"), "bfloat16")


@pytest.fixture(scope="module")
def settings(tiny, base):
    return lora_settings(tiny, base)


def lora_settings(tiny, base):
    kept = [setting for setting in tiny if not setting.startswith(("model.", "data.tokenizer"))]
    lora = ["train.lora=3", "train.steps=4", "train.checkpoint_every=2", "train.learning_rate=0.01"]
    return [*kept, f"init_from={base}", "model.attention=reference", *lora]


def config(*settings):
    return loading.load([str(setting) for setting in settings], resuming=True).runs[0]


def program(*settings):
    made = config(*settings)
    return stages.programs(made, made.make_task(), stages.make_mesh(made))[0]


def saved(trainer):
    folder = storage.path(trainer.config.run_dir) / "checkpoints"
    return checkpoints.load_newest(folder, trainer.program.state._asdict())[1]["weights"]


def held_bytes(of):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((of.state, of.frozen.shapes)))


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    """With another encoding than its base's, and with its layers stacked otherwise."""
    settings = [*settings, "model.encoding=[pope, rope]", "train.lora_full=norms"]
    trainer = Trainer(config(*settings, f"run_dir={tmp_path_factory.mktemp('run')}"))
    trainer.train()
    return trainer, settings


def test_it_starts_from_the_same_function(settings, base):
    new = program(*settings)
    model = new.model(warm_start.plan(new)().weights, new.load_constants())
    np.testing.assert_allclose(toys.logits(model, TOKENS), pe.runs.load(base).logits(TOKENS), atol=1e-6)


@pytest.mark.parametrize(
    ("setting", "adapters", "in_full"),
    [
        ("seed=0", 7, set()),
        ("train.only=attention", 4, set()),
        ("model.encoding=learned+pope", 7, {"table", "phase"}),
        ("model.qk_norm=true", 7, {"query_norm", "key_norm"}),
        ("train.lora_full=embeddings", 7, {"embed", "unembed"}),
        ("train.lora_full=norms", 7, {"attention_norm", "mlp_norm", "norm"}),
    ],
)
def test_only_what_trains_is_in_the_state(settings, setting, adapters, in_full):
    new = program(*settings, setting)
    names = [name for name in new.state.weights if "lora_" not in name]
    assert len(new.state.weights) - len(names) == 2 * adapters
    assert {
        name.removesuffix(".scale").removesuffix(".embedding").rpartition(".")[2] for name in names
    } == in_full
    assert new.state.optimizer["adam"].mu.keys() == new.state.weights.keys()
    assert {*names, *new.frozen.shapes} == weights.split(new.abstract_model)[1].keys()


def test_frozen_matrices_are_held_in_bfloat16_only_where_that_changes_nothing(settings, tmp_path):
    wide = f"init_from={hugging_face.write_chat_model(tmp_path)}"
    for changes, dtype in [
        ([], "bfloat16"),
        ([wide], "float32"),
        ([wide, "model.dtype=bfloat16"], "bfloat16"),
    ]:
        shapes = program(*settings, *changes).frozen.shapes
        assert shapes["body.stacks.0.mlp.up.kernel"].dtype == dtype
        assert shapes["body.norm.scale"].dtype == "float32"


@pytest.mark.parametrize(
    "changes",
    [
        "train.optimizer=muon model.dtype=bfloat16 model.remat=true",
        "train.optimizer=adafactor train.accumulate=2 model.encoding=[delta,rope]",
        "task=attention_transfer model.encoding=pope train.fresh_rate=2",
        "task=masked model.causal=false",
    ],
)
def test_a_step_gives_back_only_what_trains(settings, changes):
    new = program(*settings, *changes.split())
    state, _ = new.lower()[0].out_info
    assert state.weights.keys() == new.state.weights.keys()
    assert state.weights.keys().isdisjoint(new.frozen.shapes)
    assert {x.dtype.name for x in state.weights.values()} == {"float32"}


def test_an_opened_run_is_the_function_that_was_trained(trained, base):
    trainer, _ = trained
    opened, checkpoint = pe.runs.load(trainer.config.run_dir), saved(trainer)
    adapted = trainer.program.model(checkpoint, trainer.program.load_constants())
    np.testing.assert_allclose(opened.logits(TOKENS), toys.logits(adapted, TOKENS), atol=1e-5)
    assert checkpoint[PHASE].any()

    before, name = pe.runs.load(base).params, "body.stacks.{}.mlp.up.{}kernel".format
    a, b = (np.float64(checkpoint[name(1, f"lora_{factor}.")][0]) for factor in "ab")
    assert abs(a @ b).max() > 1e-3
    np.testing.assert_allclose(
        opened.params[name(1, "")][0], before[name(0, "")][1] + 16 / 3 * a @ b, atol=1e-6
    )
    np.testing.assert_array_equal(opened.params["body.embed.embedding"], before["body.embed.embedding"])


def test_it_resumes_bit_for_bit(trained, tmp_path):
    trainer, settings = trained
    shutil.copytree(trainer.config.run_dir, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/4")
    resumed = Trainer(config(*settings, f"run_dir={tmp_path}/run"))
    resumed.train()
    assert processes.losses(tmp_path / "run") == processes.losses(storage.path(trainer.config.run_dir))
    np.testing.assert_equal(*(jax.device_get(saved(each)) for each in (resumed, trainer)))


def test_a_base_that_has_changed_or_gone_is_named(trained, base, tmp_path):
    folder, moved = shutil.copytree(trained[0].config.run_dir, tmp_path / "run"), tmp_path / "moved"
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text().replace(str(base), str(moved)))
    with pytest.raises(pe.UserError, match="moved, which is gone"):
        pe.runs.load(folder)
    hugging_face.write_chat_model(moved)  # whose weights are not rounded
    with pytest.raises(pe.UserError, match="no longer has the weights that they were trained on"):
        pe.runs.load(folder)
    shutil.copytree(base, moved, dirs_exist_ok=True)
    assert pe.runs.load(folder).train_length == 16


def test_a_new_run_starts_from_the_merged_weights_of_a_lora_run(trained, tmp_path):
    parent = trained[0].config.run_dir
    child = program(f"init_from={parent}", f"run_dir={tmp_path}")
    assert (child.config.train.lora, child.config.train.length) == (None, 16)
    first = jax.device_get(warm_start.plan(child)().weights)
    np.testing.assert_equal(first, jax.device_get(dict(pe.runs.load(parent).params)))


@pytest.mark.slow
def test_a_base_that_is_a_run_may_be_extended_but_not_unfinished(trained, settings, tmp_path):
    trainer, its_settings = trained
    parent = shutil.copytree(trainer.config.run_dir, tmp_path / "parent")
    child = [*settings, f"init_from={parent}", f"run_dir={tmp_path}/child"]
    Trainer(config(*child)).train()
    before = pe.runs.load(tmp_path / "child").logits(TOKENS)
    Trainer(config(*its_settings, f"run_dir={parent}", "train.steps=10")).train()
    np.testing.assert_array_equal(pe.runs.load(tmp_path / "child").logits(TOKENS), before)
    shutil.rmtree(parent / "checkpoints/10")
    with pytest.raises(pe.UserError, match="that run is unfinished"):
        Trainer(config(*child, f"run_dir={tmp_path}/other")).train()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("train.only=embed", "leaves no linear layer to adapt"),
        ("train.only=mlp train.lora_full=embeddings", "this run trains no embeddings"),
        ("train.lora_full=biases", "train.lora_full"),
        ("train.lora=0", "train.lora must be positive"),
    ],
)
def test_what_cannot_apply_is_refused(settings, changes, message):
    with pytest.raises(pe.UserError, match=message):
        program(*settings, *changes.split())


def test_a_stored_run_of_format_2_opens(tmp_path, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(shutil.copytree(processes.ROOT / "tests/runs/format-2", tmp_path / "stored"))
    expected = json.loads((tmp_path / "stored/expected.json").read_text())
    np.testing.assert_allclose(pe.runs.load("run").logits(TOKENS)[0, -1, :8], expected["logits"], atol=1e-4)


@pytest.mark.peer
def test_an_export_is_pefts_merged_model(settings, base, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    trainer = Trainer(config(*settings, "train.lora_alpha=5", f"run_dir={tmp_path}/run"))
    trainer.train()
    ours = jax.device_get(saved(trainer))

    options = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear")
    model = peft.get_peft_model(auto.from_pretrained(base, dtype=torch.float32), options)
    modules = {"q": "query", "k": "key", "v": "value", "o": "out"}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            *_, layer, block, module, factor, _, _ = name.split(".")
            module = module.removesuffix("_proj")
            where = f"attention.{modules[module]}" if block == "self_attn" else f"mlp.{module}"
            parameter.data = torch.tensor(
                ours[f"body.stacks.0.{where}.{factor.lower()}.kernel"][int(layer)].T
            )
    assert model.get_nb_trainable_parameters()[0] == sum(x.size for x in ours.values())

    merged, opened = model.merge_and_unload(), pe.runs.load(tmp_path / "run")
    exported = auto.from_pretrained(opened.export(tmp_path / "export"))
    torch.testing.assert_close(exported.state_dict(), merged.state_dict(), atol=1e-6, rtol=0)
    np.testing.assert_allclose(opened.logits(TOKENS), hugging_face.their_logits(merged, TOKENS), atol=1e-4)
    assert abs(opened.logits(TOKENS) - pe.runs.load(base).logits(TOKENS)).max() > 0.01


@pytest.mark.peer
def test_rank_8_holds_under_a_third_of_full_fine_tunings_state():
    full, lora = (held_bytes(program(f"init_from={SMOLLM}", *rank)) for rank in ([], ["train.lora=8"]))
    assert lora < full / 3
