"""`export` and `train` replace only what they can show to be their own."""

import errno
import shutil
from pathlib import Path

import pytest

from easydel.infra.elarge_model.cli import main
from easydel.modules import load_model
from easydel.trainers import export, train
from easydel.trainers.shipping.export_folder import export_is_current
from tests.trainers import tiny

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def settings(folder, model, **sections):
    trainer = {"max_training_steps": 1} | sections.pop("trainer", {})
    return tiny.config(folder, model, trainer=trainer, **sections)


@pytest.fixture(scope="module")
def base(tmp_path_factory, llama):
    return shutil.copytree(llama, tmp_path_factory.mktemp("base") / "model")


@pytest.fixture(scope="module")
def run(tmp_path_factory, base):
    return train(settings(tmp_path_factory.mktemp("plain"), base)).folder


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, base):
    config = settings(tmp_path_factory.mktemp("adapted"), base, trainer={"lora": {"rank": 2}})
    config["model"]["chat_template"] = TEMPLATE
    return train(config).folder


@pytest.mark.parametrize("force", [False, True])
def test_what_the_run_reads_is_never_replaced(run, base, tmp_path, force):
    before = contents(base)
    (link := tmp_path / "link").symlink_to(base)
    for out in base, link:
        with pytest.raises(FileExistsError, match="what the run reads"):
            export(run, out, force=force)
    assert contents(base) == before


def test_another_model_or_run_takes_force(run, adapted, base, tmp_path, capsys):
    for source in base, adapted:
        out = shutil.copytree(source, tmp_path / source.name)
        assert main(["export", str(run), str(out)]) == 1
        assert "config.json" in (error := capsys.readouterr().err) and "--force" in error
        assert contents(out) == contents(source)
    assert main(["export", str(run), str(tmp_path / "model"), "--force"]) == 0
    assert contents(tmp_path / "model")["model.safetensors"] == contents(run / "export")["model.safetensors"]


def test_files_that_it_would_not_replace_stay_and_do_not_block_it(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = {"README.md": b"mine", "vocab.txt": b"mine too"}
    for name, data in mine.items():
        Path(name).write_bytes(data)
    for _ in range(2):
        assert contents(export(run, ".")).items() > mine.items()
    Path("adapter_config.json").write_text("{}")  # transformers would load an adapter
    with pytest.raises(FileExistsError, match=r"\(adapter_config.json\)"):
        export(run, ".")


def test_nothing_of_an_earlier_export_stays(run, adapted, tmp_path):
    earlier = contents(export(adapted, tmp_path / "first"))
    assert earlier["chat_template.jinja"].decode() == TEMPLATE and "adapter/adapter_config.json" in earlier
    moved = shutil.copytree(tmp_path / "first", tmp_path / "moved", copy_function=shutil.copyfile)
    assert contents(export(run, moved)) == contents(export(run, tmp_path / "fresh"))


def test_weights_saved_over_an_export_are_not_ours(run, base, tmp_path):
    load_model(base).save_pretrained(export(run, tmp_path))
    with pytest.raises(FileExistsError, match="not of an earlier export"):
        export(run, tmp_path)


def test_an_export_with_one_value_changed_is_not_ours(run, tmp_path):
    with (export(run, tmp_path) / "model.safetensors").open("r+b") as file:
        file.seek(-40_000, 2)
        file.write(b"mine")
    with pytest.raises(FileExistsError, match="not of an earlier export"):
        export(run, tmp_path)


def test_a_users_empty_folder_stays(run, tmp_path):
    (tmp_path / "notes").mkdir()
    assert (export(run, tmp_path) / "notes").is_dir()


def test_a_folder_that_cannot_be_renamed_takes_the_files(run, adapted, tmp_path, monkeypatch):
    def in_an_image(self, target):
        if self == out:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(self, target)

    out, rename = export(adapted, tmp_path / "out"), Path.rename
    monkeypatch.setattr(Path, "rename", in_an_image)
    assert contents(export(run, out)) == contents(export(run, tmp_path / "fresh"))


def test_a_runs_export_made_again_is_still_that_runs(run):
    before = contents(run / "export")
    assert contents(export(run, run / "export")) == before


def test_another_runs_export_of_the_same_step_does_not_answer_for_a_run(run, adapted, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    assert export_is_current(copy)
    export(adapted, copy / "export")
    assert not export_is_current(copy)


def test_a_run_with_no_checkpoint_says_so(run, tmp_path):
    shutil.copy(run / "config.json", tmp_path)
    with pytest.raises(FileNotFoundError, match="has no checkpoint"):
        export(tmp_path, tmp_path / "out")


def test_a_full_disk_leaves_the_earlier_export_whole(run, adapted, tmp_path, monkeypatch):
    before, save = contents(out := export(run, tmp_path / "out")), Path.write_bytes

    def fill(path, content):
        save(path, content)
        if path.name == "tokenizer.json" and path.is_relative_to(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(OSError, match=f"Can't write {out}: No space"):
        export(adapted, out)
    assert contents(out) == before and list(tmp_path.iterdir()) == [out]


def test_an_export_cut_off_as_its_files_move_does_not_load_and_is_made_again(run, adapted, tmp_path, monkeypatch):
    out, move = export(adapted, tmp_path / "out"), Path.replace
    (out / "README.md").write_text("mine")  # Without it, the whole folder is swapped.

    def cut_off(self, target):
        if target == out / "tokenizer.json":
            raise KeyboardInterrupt
        return move(self, target)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Path, "replace", cut_off)
        export(run, out)
    assert not (out / "config.json").exists()
    assert contents(export(run, out)) == contents(export(run, tmp_path / "fresh")) | {"README.md": b"mine"}


def test_a_finished_run_with_no_checkpoints_is_replaced_only_by_itself(run, base, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = contents(folder)
    for other in {"trainer": {"seed": 1}}, {"trainer": {"max_training_steps": 2}}, {"rows": tiny.chats(9)}:
        with pytest.raises(FileExistsError, match="results of another run"):
            train(settings(tmp_path, base, **other))
    assert contents(folder) == before
    assert train(settings(tmp_path, base)).step == 1


@pytest.mark.parametrize("name", ["metrics.jsonl", "export/notes.txt", "checkpoints/7/model.pt", "loss.png"])
def test_a_users_folder_with_a_runs_names_is_refused(base, tmp_path, name):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(FileExistsError, match=f"would replace its {name.partition('/')[0]}"):
        train(settings(tmp_path, base))
    assert path.read_text() == "mine"
