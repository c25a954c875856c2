//! The formats in which models call tools.

/// It stands at both ends of a string of Gemma's, in which nothing is escaped.
pub const GEMMA_QUOTE: &str = "<|\"|>";

/// The tags around an argument. A string stands between them as it is, and any other value as JSON.
#[derive(Debug, PartialEq, Eq)]
pub struct Tags {
    pub before_key: &'static str,
    pub after_key: &'static str,
    pub before_value: &'static [&'static str],
    pub after_value: &'static str,
}

/// How a call's arguments are spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    Json,
    Tagged(&'static Tags),
    /// `{key:value}`, with strings between two [`GEMMA_QUOTE`]s.
    Gemma,
    /// `(key=value)`, with values in JSON or in Python.
    Python,
}

/// The calls of one answer are `marker opening call (separator call)* closing`, and each call is
/// `before_name name after_name arguments after_arguments`.
///
/// Those parts are lists of pieces. A special token is always a piece of its own. A blank piece stands for white
/// space that a model may or may not write.
#[derive(Debug, PartialEq, Eq)]
pub struct CallFormat {
    /// Its names for `--tool-call-parser`, which are vLLM's.
    pub names: &'static [&'static str],
    pub marker: &'static str,
    pub opening: &'static [&'static str],
    pub before_name: &'static [&'static str],
    pub has_name: bool,
    pub after_name: &'static [&'static str],
    pub notation: Notation,
    pub after_arguments: &'static [&'static str],
    pub separator: &'static [&'static str],
    pub closing: &'static [&'static str],
    /// Whether its models may begin a call without closing their reasoning.
    pub ends_reasoning: bool,
}

impl CallFormat {
    /// All that `--tool-call-parser` can name.
    pub const NAMED: [&Self; 7] = [
        &Self::HERMES,
        &Self::QWEN_XML,
        &Self::GEMMA4,
        &Self::MISTRAL,
        &Self::GLM,
        &Self::LFM2,
        &Self::PLAIN,
    ];

    /// Only the arguments, of a function that the request has named.
    pub const BARE_ARGUMENTS: Self = Self {
        names: &[],
        marker: "",
        opening: &[],
        before_name: &[],
        has_name: false,
        after_name: &[],
        notation: Notation::Json,
        after_arguments: &[],
        separator: &[],
        closing: &[],
        ends_reasoning: false,
    };

    /// `[{"name": "look", "arguments": {"at": "top"}}]`, where the request has asked for a call.
    pub const BARE_LIST: Self = Self {
        opening: &["[", ""],
        before_name: &["{", "\"name\":", " ", "\""],
        has_name: true,
        after_name: &["\",", " ", "\"arguments\":", " "],
        after_arguments: &["}"],
        separator: &[",", " "],
        closing: &["]"],
        ..Self::BARE_ARGUMENTS
    };

    /// `<tool_call>{"name": "look", "arguments": {"at": "top"}}</tool_call>`
    pub const HERMES: Self = Self {
        names: &["hermes", "qwen", "qwen25"],
        marker: "<tool_call>",
        opening: &[],
        before_name: &["\n", "{", "\"name\":", " ", "\""],
        after_arguments: &["}", "\n", "</tool_call>"],
        separator: &["\n", "<tool_call>"],
        closing: &[],
        ..Self::BARE_LIST
    };

    /// A model that has learnt no format is told to use this one. Where it must call, it needs no marker, and writes
    /// [`Self::BARE_LIST`] or [`Self::BARE_ARGUMENTS`].
    pub const PLAIN: Self = Self {
        names: &["plain"],
        ..Self::HERMES
    };

    /// `<tool_call><function=look><parameter=at>top</parameter></function></tool_call>`, on several lines
    pub const QWEN_XML: Self = Self {
        names: &["qwen3_xml", "qwen3_coder"],
        before_name: &["\n", "<function="],
        after_name: &[">", "\n"],
        notation: Notation::Tagged(&Tags {
            before_key: "<parameter=",
            after_key: ">\n",
            before_value: &[],
            after_value: "\n</parameter>",
        }),
        after_arguments: &["</function>", "\n", "</tool_call>"],
        ends_reasoning: true,
        ..Self::HERMES
    };

    /// `<tool_call>look<arg_key>at</arg_key><arg_value>top</arg_value></tool_call>`
    pub const GLM: Self = Self {
        names: &["glm45", "glm47"],
        before_name: &[],
        after_name: &["\n"],
        notation: Notation::Tagged(&Tags {
            before_key: "<arg_key>",
            after_key: "</arg_key>",
            before_value: &["\n", "<arg_value>"],
            after_value: "</arg_value>",
        }),
        after_arguments: &["</tool_call>"],
        ..Self::HERMES
    };

    /// `<|tool_call>call:look{at:<|"|>top<|"|>}<tool_call|>`
    pub const GEMMA4: Self = Self {
        names: &["gemma4"],
        marker: "<|tool_call>",
        before_name: &["call:"],
        has_name: true,
        notation: Notation::Gemma,
        after_arguments: &["<tool_call|>"],
        separator: &["<|tool_call>"],
        ..Self::BARE_ARGUMENTS
    };

    /// `[TOOL_CALLS]look[ARGS]{"at": "top"}`
    pub const MISTRAL: Self = Self {
        names: &["mistral"],
        marker: "[TOOL_CALLS]",
        has_name: true,
        after_name: &["[ARGS]"],
        separator: &["[TOOL_CALLS]"],
        ..Self::BARE_ARGUMENTS
    };

    /// `[TOOL_CALLS][{"name": "look", "arguments": {"at": "top"}}]`, before version 11 of Mistral's tokenizer
    pub const MISTRAL_LIST: Self = Self {
        names: Self::MISTRAL.names,
        marker: Self::MISTRAL.marker,
        opening: &["", "["],
        ..Self::BARE_LIST
    };

    /// `<|tool_call_start|>[look(at="top")]<|tool_call_end|>`
    pub const LFM2: Self = Self {
        names: &["lfm2"],
        marker: "<|tool_call_start|>",
        opening: &["["],
        has_name: true,
        notation: Notation::Python,
        separator: &[",", " "],
        closing: &["]", "<|tool_call_end|>"],
        ..Self::BARE_ARGUMENTS
    };

    pub fn named(name: &str) -> Option<&'static Self> {
        let mut formats = Self::NAMED.into_iter();
        formats.find(|format| format.names.contains(&name))
    }

    /// Every piece, so that a caller can find the special tokens among them.
    pub fn pieces(&self) -> Vec<&'static str> {
        let mut pieces = [
            &[self.marker],
            self.opening,
            self.before_name,
            self.after_name,
            self.after_arguments,
            self.separator,
            self.closing,
        ]
        .concat();
        match self.notation {
            Notation::Tagged(tags) => {
                pieces.extend([tags.before_key, tags.after_key, tags.after_value]);
                pieces.extend(tags.before_value);
            }
            Notation::Gemma => pieces.push(GEMMA_QUOTE),
            Notation::Json | Notation::Python => {}
        }
        pieces
    }
}
