import sys

from bitflip.cli import common


def demo(
    out: common.Out = None, progress: common.Progress = True, as_json: common.Json = False
) -> None:
    """Scan the small classifier that comes with bitflip, harden it, and scan again. Offline."""
    import bitflip as bf
    from bitflip.api.data import open_model_and_task
    from bitflip.api.demo import hardening, rescue

    model, task = open_model_and_task(
        "fashion-cnn", "fashion-mnist-1k", weights=None, progress=progress
    )
    run = bf.scan(model, task, out=out, progress=progress)
    common.show_run(run, as_json)
    story = rescue(model.model, task, run.summary.worst[0])
    story += f"\n\n{hardening(model, task, out, progress)}"
    print(f"\n{story}", file=sys.stderr if as_json else sys.stdout)
