//! Keeps out of each command's `--help` the flags that it takes only because it shares their group.

use clap::Arg;

/// The server's flags that bear on a batch's answers or its log, by their fields' names.
const BATCH_SERVER_FLAGS: &[&str] = &[
    "allowed_local_media_path",
    "allowed_media_domains",
    "default_chat_template_kwargs",
    "json_output",
    "log_level",
    "override_generation_config",
    "reasoning_parser",
    "seed",
    "tool_call_parser",
];

fn hide_if_among(flag: Arg, fields: &[&str]) -> Arg {
    if fields.contains(&flag.get_id().as_str()) {
        flag.hide(true)
    } else {
        flag
    }
}

pub fn for_batch(flag: Arg) -> Arg {
    if BATCH_SERVER_FLAGS.contains(&flag.get_id().as_str()) {
        // If any flag's values have descriptions, clap gives every flag several lines.
        flag.help_heading("Requests and the log")
            .hide_possible_values(true)
    } else if matches!(flag.get_help_heading(), Some("Server" | "Limits")) {
        flag.hide(true)
    } else {
        hide_if_among(flag, &["models_path", "config_file"])
    }
}

fn hide_if_about_pooling(flag: Arg) -> Arg {
    if flag.get_help_heading() == Some("Embeddings and scores") {
        flag.hide(true)
    } else {
        flag
    }
}

pub fn for_run(flag: Arg) -> Arg {
    hide_if_among(hide_if_about_pooling(flag), &["max_num_seqs"])
}

pub fn for_count(flag: Arg) -> Arg {
    let about_prompts = [
        "chat_template",
        "fit_images",
        "generation_config",
        "language_model_only",
        "limit_mm_per_prompt",
    ];
    hide_if_among(hide_if_about_pooling(flag), &about_prompts)
}

pub fn for_pull(flag: Arg) -> Arg {
    let about_prompts = ["chat_template", "generation_config"];
    hide_if_among(hide_if_about_pooling(flag), &about_prompts)
}
