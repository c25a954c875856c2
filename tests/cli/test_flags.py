"""The command lines and variables of vLLM and TGI."""

import json
import re
import socket

import pytest

from reference.server import BINARY, ROOT
from tests.support.checkpoints import FAMILIES, TINY, copy_of_tiny
from tests.support.launch import PICTURE_PART, PORT, failure, launch, ok, recorded, run


def info(server):
    return ok(server.http.get("/info"))


def dialect(server):
    return {400: "vllm", 422: "tgi"}[server.chat(top_p=7).status_code]


def with_pictures(server, count):
    return server.chat([{"role": "user", "content": [PICTURE_PART] * count}])


def notices(server):
    return [line for line in server.log.splitlines() if "no effect" in line]


def refusal(*flags, env=None):
    return failure(run("serve", TINY, *flags, "--port", 0, env=env))


def test_a_vllm_command_line():
    command = """--served-model-name a b --max_model_len=1k --max-num-seqs 16 --max_num_batched_tokens 1K
        --gpu-memory-utilization .98 --limit_mm_per_prompt image=4 --dtype half --tensor-parallel-size 1
        --distributed-executor-backend=ray --tokenizer_pool_size 2 --uvicorn-log-level warning --disable-log-stats"""
    with launch("--model", TINY, "--device", "cpu", *command.split()) as server:
        models = ok(server.http.get("/v1/models"))["data"]
        assert [(entry["id"], entry["max_model_len"]) for entry in models] == [("a", 1000), ("b", 1000)]
        assert ok(server.chat(model="b"))["model"] == "b"
        response = server.http.post("/v1/responses", json={"model": "b", "input": "a", "max_output_tokens": 1})
        assert ok(response)["model"] == "b"
        assert dialect(server) == "vllm"
        assert len(notices(server)) == 2
        assert "INFO" not in server.log


def test_a_tgi_command_line():
    command = """--revision main --hostname 127.0.0.1 --max-input-tokens 100 --max-total-tokens 1K --num-shard 1
        --sharded false --max-batch-prefill-tokens 150 --max-batch-size 4 --max-batch-total-tokens 4096 --max-best-of 2
        --max-stop-sequences 1 --max-top-n-tokens 2 --max-client-batch-size 3 --max-concurrent-requests 9
        --payload-limit 2000 --disable-grammar-support"""
    expected = {"max_input_tokens": 100, "max_total_tokens": 1024, "max_best_of": 2, "max_stop_sequences": 1}
    expected |= {"max_client_batch_size": 3, "max_concurrent_requests": 9}
    with launch("--model-id", TINY, *command.split()) as server:

        def status(inputs="a", **parameters):
            body = {"inputs": inputs, "parameters": {"max_new_tokens": 1} | parameters}
            return server.http.post("/generate", json=body).status_code

        assert info(server).items() >= expected.items()
        assert dialect(server) == "tgi"
        assert status(stop=["a"], top_n_tokens=2, best_of=2, do_sample=True) == 200
        assert status(stop=["a", "b"]) == status(top_n_tokens=3) == status(best_of=3, do_sample=True) == 422
        assert status("x " * 150) == status(grammar={"type": "regex", "value": "a"}) == 422
        assert status("x" * 2000) == 413


def test_an_inference_endpoint_gives_only_variables():
    env = {"MODEL_ID": TINY, "PORT": PORT, "MAX_INPUT_LENGTH": 100, "MAX_TOTAL_TOKENS": 200}
    with launch(env=env | {"MAX_BATCH_PREFILL_TOKENS": 150, "HF_MODEL_DIR": TINY}) as server:
        assert info(server).items() >= {"max_input_tokens": 100, "max_total_tokens": 200}.items()
        assert dialect(server) == "tgi"


def test_a_flag_overrides_its_variable():
    with launch("--model-id", TINY, "--max-total-tokens", 300, env={"MAX_TOTAL_TOKENS": 200}) as server:
        assert info(server)["max_total_tokens"] == 300


def test_a_bad_variable_is_an_error_only_if_no_flag_overrides_it():
    env = {"MAX_TOTAL_TOKENS": "many"}
    result = run("--model-id", TINY, "--port", 0, env=env)
    assert result.returncode == 2 and "'many'" in result.stderr
    with launch("--model-id", TINY, "--max-total-tokens", 300, env=env) as server:
        assert info(server)["max_total_tokens"] == 300


def test_a_list_grows_on_the_command_line_and_replaces_the_files(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("served-model-name: [unused]")
    with launch("serve", TINY, "--config", file, "--served-model-name", "a", "b", "--served_model_name=c") as server:
        assert [entry["id"] for entry in ok(server.http.get("/v1/models"))["data"]] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve a --speculation --no-speculation", "'--speculation' cannot be used with '--no-speculation'"),
        ("serve a --model b", "'[MODEL]' cannot be used with '--model <MODEL>'"),
        ("serve a b", "unexpected argument 'b'"),
        ("serve a --api-key", "a value is required for '--api-key <KEY>...'"),
        ("batch a", "not provided:\n  --input-file <PATH>\n  --output-file <FILE>\n"),
        ("batch a -i b -oc --max-tokens 1", "not provided:\n  --prompt <TEXT>\n"),
    ],
)
def test_a_mistake_in_usage_has_status_2(arguments, message):
    result = run(*arguments.split())
    assert result.returncode == 2 and message in result.stderr


def test_generic_variables_are_read_only_under_tgi():
    env = {"API_KEY": "secret", "HOSTNAME": "localhost", "MAX_TOTAL_TOKENS": 200, "MODEL_ID": "other/model"}
    with launch("serve", TINY, env=env) as server:
        assert info(server)["max_total_tokens"] == 2048
    with launch("serve", TINY, "--dialect", "tgi", env=env | {"HOSTNAME": "127.0.0.1"}) as server:
        assert server.chat().status_code == 401


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("tgi-entrypoint.sh", ["--model-id", TINY], "tgi"),
        ("text-generation-launcher", ["--model", TINY], "tgi"),
        ("vllm", ["serve", TINY], "vllm"),
        ("tapetum", ["--model-id", TINY, "--dialect", "vllm"], "vllm"),
    ],
)
def test_entry_points(tmp_path, name, arguments, expected):
    (tmp_path / name).symlink_to(BINARY)
    with launch(*arguments, program=tmp_path / name) as server:
        assert dialect(server) == expected


def test_the_localai_entry_point(tmp_path):
    (tmp_path / "local-ai").symlink_to(BINARY)
    (tmp_path / "a.yaml").write_text(json.dumps({"name": "a", "parameters": {"model": str(TINY)}}))
    with launch("run", env={"MODELS_PATH": tmp_path}, program=tmp_path / "local-ai") as server:
        ok(server.chat(model="a"))


@pytest.mark.parametrize(
    "flags",
    [
        ["--limit-mm-per-prompt", "image=2"],
        ["--limit_mm_per_prompt=image=2,video=0"],
        ["--limit-mm-per-prompt", '{"image":2}'],
        ["--limit-mm-per-prompt.image", "2", "--limit-mm-per-prompt.video=0"],
    ],
    ids=" ".join,
)
def test_spellings_of_the_picture_limit(flags):
    with launch("serve", TINY, *flags) as server:
        assert [with_pictures(server, count).status_code for count in (2, 3)] == [200, 400]


def test_nested_dotted_keys():
    lengths = []
    for flags in [
        ["--mm-processor-kwargs.size.longest_edge=24"],
        ['--mm_processor_kwargs={"size":{"longest_edge":24}}'],
        [],
    ]:
        with launch("serve", TINY, *flags) as server:
            lengths.append(ok(with_pictures(server, 1))["usage"]["prompt_tokens"])
    assert lengths[0] == lengths[1] < lengths[2]


@pytest.mark.parametrize(("mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_config_file_yields_to_the_command_line(tmp_path, mark, line_end):
    lines = [f"model: {TINY}", "served-model-name: [a, b]", "max_model_len: 300", "max-best-of: 3"]
    lines += ["limit-mm-per-prompt:", "  image: 1", "enforce-eager: true", "disable-grammar-support: false"]
    (file := tmp_path / "flags.yaml").write_bytes((mark + line_end.join(lines)).encode())
    with launch("serve", "--max-best-of", 5, "--config", file) as server:
        assert info(server).items() >= {"model_id": "a", "max_total_tokens": 300, "max_best_of": 5}.items()
        assert with_pictures(server, 2).status_code == 400
        ok(server.chat(model="b", guided_regex="a"))


@pytest.mark.parametrize(
    ("setting", "flags"),
    [
        ("enable-prefix-caching: false", "--enable-prefix-caching"),
        ("no-enable-prefix-caching: true", "--enable-prefix-caching"),
        ("speculation: true", "--no-speculation"),
        ("no-speculation: true", "--speculation"),
        ("max-num-queued-reqs: 5", "--max-concurrent-requests 1024"),
    ],
)
def test_a_config_file_yields_to_another_flag_for_the_same_setting(tmp_path, setting, flags):
    (file := tmp_path / "flags.yaml").write_text(setting)
    with launch("serve", TINY, "--config", file, *flags.split()) as server:
        usages = [ok(with_pictures(server, 1))["usage"] for _ in range(2)]
        assert usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
        assert (info(server)["max_concurrent_requests"], notices(server)) == (1024, [])


def test_a_previews_range_ends_at_what_the_servers_budget_allows():
    with launch("serve", TINY, "--max-image-tokens", 40) as server:

        def preview(**fields):
            body = {"messages": [{"role": "user", "content": [PICTURE_PART]}]} | fields
            return ok(server.http.post("/ui/preview", json=body))["pictures"][0]

        default = preview()
        raised = preview(max_image_tokens=1000)
    assert default["min_tokens"] < default["tokens"] == default["max_tokens"] == raised["max_tokens"] < raised["tokens"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("max-model-lem: 5", "--max-model-len"), ("a: [", "line"), ("kv-cache-dtype: fp8", "kv-cache-dtype")],
)
def test_a_bad_config_file_is_named(tmp_path, text, cause):
    (file := tmp_path / "flags.yaml").write_text(text)
    message = refusal("--config", file)
    assert "flags.yaml" in message and cause in message


def test_idle_flags_share_one_notice():
    command = """--trust-remote-code --cuda-graphs 0 --disable-custom-kernels --speculate 2 --validation-workers 2
        --waiting-served-ratio 1.2 --max-waiting-tokens 20 --shard-uds-path shards --master-addr localhost
        --master-port 29500 --otlp-endpoint none --otlp-service-name tgi --usage-stats off --env --enforce-eager
        --speculative-max-model-len 9 --distributed-executor-backend ray --tokenizer_pool_size 2 --swap-space 4
        --enable-chunked-prefill --speculative-config {} --enable-auto-tool-choice"""
    with launch("serve", TINY, *command.split()) as server:
        [notice] = notices(server)
    assert sorted(re.findall(r"--[\w-]+", notice)) == sorted(re.findall(r"--\S+", command))


@pytest.mark.parametrize(
    "flags",
    [
        "--quantize bitsandbytes",
        "--quantization bitsandbytes",
        "--kv-cache-dtype fp8",
        "--pipeline-parallel-size 2",
        "-n 2",
        "--tokenizer-config-path x.json",
        "--reasoning-parser-plugin x.py",
        "--rope-scaling linear",
        "--rope-factor 2",
        "--watermark-gamma 0.5",
        "--watermark-delta 2",
        "--ngrok",
        '--hf-overrides {"a":1}',
    ],
)
def test_a_flag_that_would_change_results_is_refused(flags):
    message = refusal(*flags.split())
    assert flags.split()[0] in message and "not implemented" in message


@pytest.mark.parametrize(("name", "value"), [("QUANTIZE", "eetq"), ("KV_CACHE_DTYPE", "fp8_e5m2")])
def test_a_refused_variable_is_named(name, value):
    assert name in refusal("--dialect", "tgi", env={name: value})


def scored(*flags, env=None):
    """An answer with its log-probabilities, whose last bits change when sums are taken in another order."""
    with launch("--model-id", TINY, "--device", "cpu", "--dtype", "float32", *flags, env=env) as server:
        return ok(server.chat(temperature=0, logprobs=True, top_logprobs=20))["choices"]


def test_spellings_of_quantization():
    spellings = [scored(flag, "fp8") for flag in ["--quantization", "-q", "--quantize"]]
    assert spellings == [scored(env={"QUANTIZE": "fp8"})] * 3
    assert spellings[0] != scored() == scored("--quantization", "None")


def test_spellings_of_tensor_parallelism():
    spellings = [scored(flag, 2) for flag in ["--tensor-parallel-size", "-tp", "--num-shard"]]
    assert spellings == [scored("--sharded", "true", env={"NUM_SHARD": 2})] * 3
    assert spellings[0] != scored() == scored("--sharded", "true")


@pytest.mark.parametrize("flag", ["--gpu-memory-utilization", "--cuda-memory-fraction"])
def test_a_share_of_a_card_gets_a_notice_on_the_cpu(flag):
    with launch("serve", TINY, "--device", "cpu", flag, 0.9) as server:
        [notice] = notices(server)
    assert "--gpu-memory-utilization" in notice and "CPU" in notice


def test_a_card_that_is_not_there_is_an_error():
    assert "--device cuda" in refusal("--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("--max-model-length", "--max-model-len"), ("--modelid", "--model-id"), ("--api_kye", "--api-key")],
)
def test_a_mistyped_flag_gets_a_suggestion(typed, meant):
    message = refusal(typed, "1")
    assert typed in message and f"did you mean {meant}?" in message


@pytest.mark.parametrize(
    "flags",
    [
        "--max-model-len 0",
        "--dtype int4",
        "--threads many",
        "--limit-mm-per-prompt x",
        "--device tpu",
        "--gpu-memory-utilization 90",
    ],
)
def test_a_bad_value_is_named(flags):
    result = run("serve", TINY, *flags.split(), "--port", 0)
    assert result.returncode == 2
    assert all(word in result.stderr for word in [*flags.split(), "expected"])


def test_context_and_threads_are_lowered_with_a_notice():
    with launch("--model-id", TINY, "--max-total-tokens", 128000, "--max-input-tokens", 127000, "--threads", 1600) as s:
        assert info(s).items() >= {"max_total_tokens": 2048, "max_input_tokens": 2047}.items()
        assert re.search("WARN.*128000.*2048", s.log) and re.search("WARN.*1600 threads", s.log)


def test_seed_repeats_a_run():
    answers = []
    for seed in [1, 1, 2]:
        with launch("serve", TINY, "--seed", seed) as server:
            answers.append(ok(server.chat(max_tokens=12, ignore_eos=True))["choices"])
    assert answers[0] == answers[1] != answers[2]


def test_template_tokenizer_and_generation_config_from_elsewhere(tmp_path):
    folder = copy_of_tiny(tmp_path, without=["tokenizer.json"])
    (tmp_path / "chat.jinja").write_text("Q: {{ messages | length }}")
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 3}')
    flags = ["--chat-template", tmp_path / "chat.jinja", "--tokenizer", TINY, "--generation-config", tmp_path]
    with launch("serve", folder, *flags) as server:
        assert server.templated() == "Q: 1"
        assert ok(server.chat(max_tokens=None, ignore_eos=True))["usage"]["completion_tokens"] == 3


def test_tokenizer_mode_mistral():
    case = recorded("text alone", "pixtral_mistral")
    with launch("serve", FAMILIES / "pixtral_mistral/checkpoint", "--tokenizer_mode", "mistral") as server:
        assert ok(server.chat(case["messages"], return_token_ids=True))["prompt_token_ids"] == case["prompt_token_ids"]


def test_the_default_address_is_loopback_and_the_log_says_how_to_open_it():
    with launch("serve", TINY, env={"HOSTNAME": "some-pod"}) as server:
        ok(server.chat())
        assert server.url in server.log and "--host 0.0.0.0" in server.log


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--address", f":{PORT}"], {}),
        (["--hostname", "some-pod", "--port", PORT], {}),
        (["--dialect", "tgi"], {"HOSTNAME": "some-pod", "PORT": PORT}),
        (["--port", PORT], {"TAPETUM_HOST": "0.0.0.0"}),
    ],
)
def test_what_means_every_interface(flags, env):
    # The port is taken on loopback, so the server says where it would listen and never opens to the network.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        env = {name: value.replace(PORT, port) for name, value in env.items()}
        result = run("serve", TINY, *(flag.replace(PORT, port) for flag in flags), env=env)
    assert f"0.0.0.0:{port}" in failure(result)


@pytest.mark.parametrize(("flag", "port"), [("--model", 8000), ("--model-id", 3000), ("--config-file", 8080)])
def test_default_ports(tmp_path, flag, port):
    (file := tmp_path / "a.yaml").write_text(json.dumps({"name": "a", "parameters": {"model": str(TINY)}}))
    host = "127.84.65.80"  # A loopback address that a developer's own servers are not on.
    with socket.create_server((host, port)):
        assert f"{host}:{port}" in failure(run(flag, file if flag == "--config-file" else TINY, "--host", host))


def test_help_shows_our_own_names_in_groups():
    text = run("serve", "--help").stdout
    assert all(f"\n{group}:\n" in text for group in ["Server", "Limits", "Pictures", "Engine", "Model files"])
    assert "--max-model-len" in text and "--max-total-tokens" not in text


@pytest.mark.parametrize("command", ["run", "serve", "count", "pull", "list", "rm"])
def test_the_flags_page_has_every_flag(command):
    flags = set(re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", run(command, "--help").stdout, re.MULTILINE))
    assert flags and flags <= set(re.findall("--[a-z-]+", (ROOT / "docs/flags.md").read_text()))
