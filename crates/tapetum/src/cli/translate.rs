//! Rewrites another server's command line and variables as ours, before they are parsed.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::CommandFactory;
use serde_json::{Value, json};
use tapetum_models::checkpoint::read_text;

use super::Cli;
use super::aliases::{LOCALAI_VARIABLES, Meaning, OTHERS, SHORT, TGI};
use super::localai_access::{LocalAiAccess, Setting};

pub struct Translated {
    pub arguments: Vec<OsString>,
    pub notices: Vec<String>,
}

/// Two flags for one setting. The later source wins, and only the command line may not have both.
const RIVALS: [[&str; 2]; 2] = [
    ["speculation", "no-speculation"],
    ["max-concurrent-requests", "max-num-queued-reqs"],
];

pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A flag, with `-` for `_`, and the values that belong to it.
struct Flag {
    name: String,
    /// As the user wrote it: a flag, or a variable.
    typed: String,
    values: Vec<String>,
}

fn meaning(name: &str) -> Option<Meaning> {
    TGI.iter()
        .chain(OTHERS)
        .find(|(alias, _)| *alias == name)
        .map(|(_, meaning)| *meaning)
}

pub fn truth(word: &str) -> Option<bool> {
    match word.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}

pub fn translate(mut arguments: Vec<OsString>, variables: Variables<'_>) -> Result<Translated> {
    let program = Path::new(&arguments.remove(0))
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let launched_as_tgi =
        ["tgi-entrypoint.sh", "text-generation-launcher"].contains(&program.as_str());
    let variables = &|name: &str| {
        variables(name)
            .map(|value| value.trim().to_owned())
            .filter(|value| !value.is_empty())
    };
    let names_models = [
        "MODEL_ID",
        "MODELS_PATH",
        "LOCALAI_MODELS_PATH",
        "CONFIG_FILE",
        "LOCALAI_CONFIG_FILE",
    ]
    .iter()
    .any(|name| variables(name).is_some());
    let is_localai_run = program == "local-ai"
        || arguments
            .iter()
            .any(|word| word.to_string_lossy().starts_with("--models-path"));
    let first = arguments.first().and_then(|word| word.to_str());
    let subcommand = if matches!(first, Some("batch" | "run-batch")) {
        "batch"
    } else {
        "serve"
    };
    let explicit = match first {
        Some("serve" | "batch" | "run-batch") => true,
        Some("run") if is_localai_run => true,
        Some(flag)
            if flag.starts_with('-') && !["-h", "--help", "-V", "--version"].contains(&flag) =>
        {
            false
        }
        None if names_models || launched_as_tgi => false,
        _ => {
            return Ok(Translated {
                arguments: spell_out(arguments),
                notices: Vec::new(),
            });
        }
    };
    let words = arguments
        .into_iter()
        .skip(usize::from(explicit))
        .map(|word| word.into_string().ok().context("a flag is not valid UTF-8"));

    let mut command = Cli::command();
    command.build();
    let translator = Translator {
        command: command
            .find_subcommand(subcommand)
            .context("there is no such command")?,
    };
    let (positional, typed) = translator.group(words.collect::<Result<_>>()?)?;
    let file = typed
        .iter()
        .find(|flag| flag.name == "config")
        .and_then(|flag| flag.values.first());
    let mut flags = file
        .map(|path| read_config(path).with_context(|| format!("--config {path}")))
        .transpose()?
        .unwrap_or_default();
    flags.retain(|flag| flag.name != "model" || positional.is_empty());
    flags.extend(typed);

    let last = |name: &str| flags.iter().rfind(|flag| flag.name == name);
    let has_model = !positional.is_empty() || last("model").is_some();
    let has_model_files = ["models-path", "config-file"]
        .iter()
        .any(|name| last(name).is_some());
    let implied = launched_as_tgi
        || last("model-id").is_some()
        || !has_model && !has_model_files && variables("MODEL_ID").is_some();
    let is_tgi = last("dialect").map_or(implied, |flag| flag.values == ["tgi"]);
    let mut names: Vec<(&str, &str)> = vec![("api-key", "VLLM_")];
    if is_tgi {
        names.extend(
            TGI.iter()
                .filter(|(name, _)| *name != "model-id" || !has_model)
                .map(|(name, _)| (*name, "")),
        );
    } else if !has_model && last("model-id").is_none() {
        names.extend(
            LOCALAI_VARIABLES
                .iter()
                .flat_map(|name| [(*name, ""), (*name, "LOCALAI_")]),
        );
    }
    names.push(("api-keys", "LOCALAI_"));
    let from_variable = |(name, prefix): (&str, &str)| {
        let typed = format!("{prefix}{}", name.to_uppercase().replace('-', "_"));
        Some(Flag {
            name: name.to_owned(),
            values: vec![variables(&typed)?],
            typed,
        })
    };
    let is_localai = !is_tgi && (has_model_files || !has_model && last("model-id").is_none());
    let localai = if subcommand == "serve" {
        LocalAiAccess::read(variables, is_localai)?
    } else {
        Default::default()
    };
    let from_localai = |Setting {
                            flag,
                            variable,
                            value,
                        }| {
        // Its keys have commas between them, as those of its flag do.
        let name = if flag == "api-key" { "api-keys" } else { flag };
        Flag {
            name: name.to_owned(),
            typed: variable,
            values: vec![value],
        }
    };
    let takes_no_defaults = is_tgi && subcommand == "serve" && last("generation-config").is_none();
    let from_variables = localai
        .settings
        .into_iter()
        .map(from_localai)
        .chain(names.into_iter().filter_map(from_variable));
    let flags: Vec<Flag> = from_variables.chain(flags).collect();

    let (mut ours, mut notices) = (Vec::new(), Vec::new());
    if variables("API_KEY").is_some() && !flags.iter().any(|flag| flag.name.starts_with("api-key"))
    {
        notices.push(
            "API_KEY is read only where TGI or LocalAI is launched, so no key is asked for; give --api-key".to_owned(),
        );
    }
    for flag in flags {
        translator.apply(flag, &mut ours, &mut notices)?;
    }
    for (name, values) in [
        ("api-key", localai.keys),
        ("allowed-origins", localai.origins),
    ] {
        ours.extend((!values.is_empty()).then(|| Flag {
            name: name.to_owned(),
            typed: String::new(),
            values,
        }));
    }
    let start = ["tapetum", subcommand]
        .into_iter()
        .chain(is_tgi.then_some("--dialect=tgi"))
        // TGI takes no sampling defaults from generation_config.json.
        .chain(takes_no_defaults.then_some("--generation-config=vllm"))
        .map(str::to_owned)
        .chain(positional);
    let flags = ours
        .into_iter()
        .flat_map(|Flag { name, values, .. }| match &values[..] {
            [] => vec![format!("--{name}")],
            values => values
                .iter()
                .map(|value| format!("--{name}={value}"))
                .collect(),
        });
    Ok(Translated {
        arguments: start.chain(flags).map(OsString::from).collect(),
        notices,
    })
}

/// The commands that only we have take no other server's names, but for the short ones of the engine's flags.
fn spell_out(arguments: Vec<OsString>) -> Vec<OsString> {
    let spelled = |word: &str| {
        let (typed, value) = word.split_at(word.find('=').unwrap_or(word.len()));
        let (_, long) = SHORT
            .iter()
            .find(|(short, _)| *short == typed && ["-q", "-tp"].contains(short))?;
        Some(format!("--{long}{value}").into())
    };
    let (flags, rest) = arguments.split_at(
        arguments
            .iter()
            .position(|word| word == "--")
            .unwrap_or(arguments.len()),
    );
    let flags = flags.iter().map(|word| {
        word.to_str()
            .and_then(spelled)
            .unwrap_or_else(|| word.clone())
    });
    ["tapetum".into()]
        .into_iter()
        .chain(flags)
        .chain(rest.iter().cloned())
        .collect()
}

/// vLLM's file of flags.
fn read_config(path: &str) -> Result<Vec<Flag>> {
    let entries: Option<serde_json::Map<String, Value>> =
        serde_yaml_ng::from_str(&read_text(Path::new(path))?)?;
    let word = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let flag = |(key, value): (String, Value)| {
        let values = value.as_array().map_or_else(
            || vec![word(&value)],
            |items| items.iter().map(word).collect(),
        );
        (!value.is_null()).then(|| Flag {
            name: key.replace('_', "-"),
            typed: format!("{key} in {path}"),
            values,
        })
    };
    Ok(entries.into_iter().flatten().filter_map(flag).collect())
}

struct Translator<'a> {
    command: &'a clap::Command,
}

impl Translator<'_> {
    /// The most values that a flag takes, or `None` if nobody has that flag.
    fn arity(&self, name: &str) -> Option<usize> {
        let ours = |name: &str| {
            Some(
                self.command
                    .get_arguments()
                    .find(|argument| argument.get_long() == Some(name))?
                    .get_num_args()?
                    .max_values(),
            )
        };
        match meaning(name) {
            Some(Meaning::Ours(name)) => ours(name),
            Some(Meaning::IdleSwitch(_)) => Some(0),
            Some(_) => Some(1),
            None => ours(name).or_else(|| {
                matches!(meaning(name.strip_prefix("no-")?)?, Meaning::IdleSwitch(_)).then_some(0)
            }),
        }
    }

    fn unknown(&self, name: &str, typed: &str) -> anyhow::Error {
        let known = self
            .command
            .get_arguments()
            .filter_map(|argument| argument.get_long())
            .chain(TGI.iter().chain(OTHERS).map(|(name, _)| *name));
        let nearest = known
            .map(|known| (strsim::damerau_levenshtein(name, known), known))
            .min_by_key(|(distance, _)| *distance);
        match nearest.filter(|(distance, _)| *distance <= (name.len() / 3).max(2)) {
            Some((_, known)) => anyhow::anyhow!("unknown flag {typed}; did you mean --{known}?"),
            None => anyhow::anyhow!(
                "unknown flag {typed}; `tapetum {} --help` lists them",
                self.command.get_name()
            ),
        }
    }

    /// Splits words into those that are not flags, and flags with their values.
    fn group(&self, words: Vec<String>) -> Result<(Vec<String>, Vec<Flag>)> {
        let is_flag = |word: &String| {
            word.starts_with("--")
                || word == "-h"
                || SHORT
                    .iter()
                    .any(|(short, _)| word.split('=').next() == Some(short))
        };
        let (mut words, mut positional, mut flags) =
            (words.into_iter().peekable(), Vec::new(), Vec::<Flag>::new());
        while let Some(word) = words.next() {
            if !is_flag(&word) || word == "-h" {
                positional.push(word);
                continue;
            }
            let (typed, attached) = word
                .split_once('=')
                .map_or((word.as_str(), None), |(typed, value)| {
                    (typed, Some(value.to_owned()))
                });
            let long = SHORT
                .iter()
                .find(|(short, _)| *short == typed)
                .map_or(&typed[2..], |(_, long)| long);
            let (name, keys) = long
                .split_once('.')
                .map_or((long, None), |(name, keys)| (name, Some(keys)));
            let name = name.replace('_', "-");
            let arity = self
                .arity(&name)
                .ok_or_else(|| self.unknown(&name, typed))?;
            let mut values: Vec<String> = match attached {
                Some(value) => vec![value],
                // Some servers' switches take an optional `true` or `false`.
                None if arity == 0 => words
                    .next_if(|word| truth(word).is_some())
                    .into_iter()
                    .collect(),
                None => std::iter::from_fn(|| words.next_if(|word| !is_flag(word)))
                    .take(arity)
                    .collect(),
            };
            if let Some(keys) = keys {
                let earlier = flags
                    .iter()
                    .rfind(|flag| flag.name == name)
                    .and_then(|flag| serde_json::from_str(flag.values.first()?).ok());
                values = vec![
                    set_nested(earlier.unwrap_or_default(), keys, &values.concat()).to_string(),
                ];
            }
            flags.push(Flag {
                name,
                typed: typed.to_owned(),
                values,
            });
        }
        Ok((positional, flags))
    }

    /// A flag replaces what came before under its name, unless both were typed on the command line as a list.
    fn apply(
        &self,
        Flag {
            name,
            typed,
            mut values,
        }: Flag,
        ours: &mut Vec<Flag>,
        notices: &mut Vec<String>,
    ) -> Result<()> {
        let arity = self
            .arity(&name)
            .ok_or_else(|| self.unknown(&name, &typed))?;
        let value = values.first().cloned().unwrap_or_default();
        let caching_is_off = ours
            .iter()
            .any(|earlier| earlier.name == "no-enable-prefix-caching");
        let mut set = |name: &str, values: Option<Vec<String>>| {
            if let Some(rivals) = RIVALS
                .iter()
                .find(|rivals| rivals.contains(&name) && values.is_some())
            {
                ours.retain(|earlier| {
                    !rivals.contains(&earlier.name.as_str()) || earlier.typed.starts_with('-')
                });
            }
            ours.retain(|earlier| {
                earlier.name != name || arity > 1 && earlier.typed.starts_with('-')
            });
            ours.extend(values.map(|values| Flag {
                name: name.to_owned(),
                typed: typed.clone(),
                values,
            }));
        };
        let is_on = arity > 0
            || values.is_empty()
            || truth(&value)
                .with_context(|| format!("{typed} is {value:?}, but must be true or false"))?;
        values.retain(|_| arity > 0);
        if name == "api-keys" {
            values = values
                .iter()
                .flat_map(|keys| keys.split(','))
                .map(str::to_owned)
                .collect();
            // A comma may end the list, but a list with no key at all is refused later.
            if values.iter().any(|key| !key.trim().is_empty()) {
                values.retain(|key| !key.trim().is_empty());
            }
        }
        if ["quantize", "quantization"].contains(&name.as_str())
            && let Err(problem) = super::values::quantization(&value)
        {
            bail!("{typed} {value} {problem}");
        }
        match meaning(&name) {
            None if name.starts_with("no-")
                && meaning(&name[3..]).is_some()
                && name != "no-enable-prefix-caching" =>
            {
                notices.push(format!("{typed} has no effect here"));
            }
            None => set(&name, is_on.then_some(values)),
            Some(Meaning::Ours(name)) => set(name, is_on.then_some(values)),
            Some(_) if name == "enable-prefix-caching" && (!is_on || caching_is_off) => {
                set("no-enable-prefix-caching", (!is_on).then(Vec::new))
            }
            Some(Meaning::Idle(reason) | Meaning::IdleSwitch(reason)) => {
                notices.push(format!("{typed} has no effect here: {reason}"))
            }
            Some(Meaning::Only(accepted)) if accepted.contains(&value.to_lowercase().as_str()) => {}
            Some(Meaning::Only([])) => bail!("{typed} is not implemented; remove it"),
            Some(Meaning::Only(accepted)) => {
                bail!(
                    "{typed} {value} is not implemented; remove it, or give {}",
                    accepted.join(" or ")
                )
            }
            Some(Meaning::Hostname) => {
                let is_address = value == "localhost" || value.parse::<IpAddr>().is_ok();
                set(
                    "host",
                    Some(vec![if is_address {
                        value
                    } else {
                        "0.0.0.0".to_owned()
                    }]),
                );
            }
            Some(Meaning::Address) => {
                let (host, port) = value.rsplit_once(':').with_context(|| {
                    format!("{typed} is {value:?}, but must be host:port or :port")
                })?;
                set(
                    "host",
                    Some(vec![
                        if host.is_empty() {
                            "0.0.0.0"
                        } else {
                            host.trim_matches(['[', ']'])
                        }
                        .to_owned(),
                    ]),
                );
                set("port", Some(vec![port.to_owned()]));
            }
        }
        Ok(())
    }
}

/// Sets `a.b` in a JSON object, as vLLM's dotted flags do.
fn set_nested(mut object: Value, keys: &str, text: &str) -> Value {
    let target = keys.split('.').fold(&mut object, |value, key| {
        if !value.is_object() {
            *value = json!({});
        }
        &mut value[key]
    });
    *target = serde_json::from_str(text).unwrap_or_else(|_| text.into());
    object
}
