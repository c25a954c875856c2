//! `tapetum completions` prints a script with which a shell completes commands, flags and cached models' names.

use std::io::Write;

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;

use super::streams::Stdout;

/// clap's scripts know only fixed words, so these add the models.
const BASH_MODELS: &str = r#"
_tapetum_with_models() {
    _tapetum "$@"
    if [[ $COMP_CWORD -ge 2 && $2 != -* ]]; then
        # With no words to offer, the shell completes paths.
        [[ $3 == -* || ${COMP_WORDS[1]} == completions || ${COMP_WORDS[1]} == help ]] || COMPREPLY=()
        case "${COMP_WORDS[1]} $COMP_CWORD" in
            "run 2" | "serve 2" | "batch 2" | "count 2" | "pull "* | "rm "*)
                COMPREPLY+=($(compgen -W "$(tapetum list --names 2>/dev/null)" -- "$2")) ;;
        esac
    fi
}
complete -F _tapetum_with_models -o bashdefault -o default tapetum
"#;
const FISH_MODELS: &str = r#"complete -c tapetum -n "__fish_seen_subcommand_from run serve batch count pull rm" -a "(tapetum list --names 2>/dev/null)"
"#;
const ZSH_MODELS: &str = r#"{compadd -- $(tapetum list --names 2>/dev/null); _files -/}"#;

#[derive(Args)]
pub struct CompletionsArgs {
    shell: Shell,
}

pub fn completions(arguments: &CompletionsArgs, command: &Command) -> Result<()> {
    let mut generated = Vec::new();
    let mut command = without_hidden_flags(command);
    clap_complete::generate(arguments.shell, &mut command, "tapetum", &mut generated);
    let generated = String::from_utf8(generated)?;
    let script = match arguments.shell {
        Shell::Bash => generated + BASH_MODELS,
        Shell::Fish => generated + FISH_MODELS,
        Shell::Zsh => {
            // With clap's two colons before a repeated argument, zsh offers no flag once that argument may begin.
            let generated = generated.replace("\n'*::", "\n'*:");
            generated.lines().map(with_zsh_models).collect()
        }
        _ => generated,
    };
    Ok(Stdout::open()?.write_all(script.as_bytes())?)
}

/// A positional argument's line is `':NAME -- HELP:ACTION' \`, with more in front if it is optional or repeated.
fn with_zsh_models(line: &str) -> String {
    let names = [":model -- ", ":models -- ", ":positional_model -- "];
    if names.iter().any(|name| line.contains(name)) {
        format!("{}\n", line.replace("_default", ZSH_MODELS))
    } else {
        format!("{line}\n")
    }
}

/// clap's scripts would offer hidden flags too. Arguments cannot be taken out of a command, so each is made anew.
fn without_hidden_flags(command: &Command) -> Command {
    command.clone().mut_subcommands(|subcommand| {
        let flags = subcommand.get_arguments();
        let shown = flags.filter(|flag| !flag.is_hide_set()).cloned();
        // clap takes only names that last as long as the process.
        let name: &str = subcommand.get_name().to_owned().leak();
        Command::new(name)
            .about(subcommand.get_about().cloned().unwrap_or_default())
            .args(shown)
    })
}
