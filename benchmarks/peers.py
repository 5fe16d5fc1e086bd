"""Other engines on the same weights in float32, each in the fastest of a few set-ups, on the settings that it has.

llama.cpp needs `llama-server` on the path and `pip install gguf`; CTranslate2 needs `pip install ctranslate2`.
"""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
from measuring import Case, now, settings_of, timed_sweep, without

Run = Callable[[list[list[int]], list[dict[str, Any]]], list[list[str]]]  # prompts, settings -> texts by setting
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
CORES = os.cpu_count() or 1


def against(
    peer: Callable[[Any, Path, int], Iterator[tuple[str, Run]]], model: Any, examples: pd.DataFrame, case: Case
) -> None:
    prompts = [model.tokenizer(model.prompt(text))["input_ids"] for text in examples["input"]]
    results, ours = timed_sweep(model, model.model, examples, case)
    settings, outputs, seconds = settings_of(results), results.outputs.groupby("setting")["output"].agg(list), []
    with tempfile.TemporaryDirectory() as folder:
        for name, run in peer(model, Path(folder), len(prompts)):
            run([prompts[0][-8:]], [{**settings[0], "max_new_tokens": 2}])  # warm-up
            start = now()
            texts = run(prompts, list(settings.values()))
            seconds.append(now() - start)
            fixed = [
                (outputs[n], own) for (n, s), own in zip(settings.items(), texts, strict=True) if not s["do_sample"]
            ]
            same = [a == b for pair in fixed for a, b in zip(*pair, strict=True)]
            print(f"  {name}: {seconds[-1]:.1f} s; {sum(same)} of {len(same)} unsampled outputs are equal", flush=True)
    best = min(ours.seconds, timed_sweep(model, model.model, examples, case)[1].seconds)
    print(f"  grugkit {best:.1f} s, {min(seconds) / best:.2f}x")


def against_llama_server(model: Any, examples: pd.DataFrame, case: Case) -> None:
    against(llama_server, model, examples, without(case, "num_beams", "early_stopping"))


def against_ctranslate2(model: Any, examples: pd.DataFrame, case: Case) -> None:
    against(ctranslate, model, examples, case)


def ctranslate(model: Any, folder: Path, rows: int) -> Iterator[tuple[str, Run]]:
    import ctranslate2

    words = model.tokenizer
    ctranslate2.converters.TransformersConverter(model.identity.name).convert(
        str(folder), quantization="float32", force=True
    )
    for batch, at_once in ((rows, 1), (1, 1), (1, CORES)):
        generator = ctranslate2.Generator(str(folder), inter_threads=at_once, intra_threads=CORES // at_once)

        def run(prompts: list, settings: list, generator: Any = generator, batch: int = batch) -> list[list[str]]:
            tokens, texts = [words.convert_ids_to_tokens(ids) for ids in prompts], []
            for setting in settings:
                sampling = {"temperature": "sampling_temperature", "top_k": "sampling_topk", "top_p": "sampling_topp"}
                done = generator.generate_batch(
                    tokens,
                    max_batch_size=batch,
                    max_length=setting["max_new_tokens"],
                    beam_size=setting["num_beams"],
                    repetition_penalty=setting["repetition_penalty"],
                    include_prompt_in_result=False,
                    **{theirs: setting[ours] for ours, theirs in sampling.items() if ours in setting},
                )
                texts.append([words.decode(each.sequences_ids[0], skip_special_tokens=True) for each in done])
            return texts

        yield f"CTranslate2 {ctranslate2.__version__}, batches of {batch}, {at_once} at once", run


def llama_server(model: Any, folder: Path, rows: int) -> Iterator[tuple[str, Run]]:
    write_gguf(model.model, model.tokenizer, folder / "model.gguf")
    for slots in (rows, 3 * rows):
        with serving(folder / "model.gguf", slots) as url:

            def run(prompts: list, settings: list, url: str = url, slots: int = slots) -> list[list[str]]:
                """Each slot keeps one prompt, which it reads once."""
                lanes = min(slots // len(prompts), len(settings))
                texts = [[""] * len(prompts) for _ in settings]

                def work(slot: int) -> None:
                    lane, row = divmod(slot, len(prompts))
                    for number in range(lane, len(settings), lanes):
                        texts[number][row] = complete(url, prompts[row], settings[number], slot)

                with ThreadPoolExecutor(slots) as clients:
                    list(clients.map(work, range(lanes * len(prompts))))
                return texts

            yield f"llama-server, {slots} slots", run


def complete(url: str, prompt: list[int], setting: dict[str, Any], slot: int) -> str:
    body = {
        "prompt": prompt,
        "id_slot": slot,
        "n_predict": setting["max_new_tokens"],
        "samplers": ["penalties", "temperature", "top_k", "top_p"],
        "repeat_penalty": setting["repetition_penalty"],
        "repeat_last_n": 1024,
        **{name: setting.get(name, off) for name, off in (("temperature", 0), ("top_k", 1), ("top_p", 1))},
    }
    with LOOPBACK.open(f"{url}/completion", json.dumps(body).encode(), timeout=600) as reply:
        return json.load(reply)["content"]


@contextlib.contextmanager
def serving(file: Path, slots: int, tokens: int = 1024) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sizes = {"--port": port, "-np": slots, "-c": tokens * slots, "-t": CORES}
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--offline", "--no-webui"]
    command += [str(part) for pair in sizes.items() for part in pair]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                time.sleep(0.2)
                with contextlib.suppress(OSError), LOOPBACK.open(f"http://127.0.0.1:{port}/health"):
                    break
            else:
                raise SystemExit(f"llama-server did not start; run it by hand: {' '.join(map(str, command))}")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def write_gguf(model: Any, tokenizer: Any, file: Path, temperature: float | None = None) -> None:
    """For SmolLM2, which has Llama's shape. `temperature` is a default that the file recommends."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_types([3 if token in tokenizer.added_tokens_decoder else 1 for token in range(config.vocab_size)])
    merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    writer.add_token_merges(merges or ["Ā Ā"])  # llama.cpp wants at least one
    if temperature:
        writer.add_float32("general.sampling.temp", temperature)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
