//! What a server's operator may change about the use of a chat template.

use serde_json::{Map, Value};

use super::{ChatTemplate, ContentForms};

/// The form in which a template is given every message's content.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ContentFormat {
    String,
    List,
}

#[derive(Clone, Default)]
pub struct TemplateOverrides {
    /// Each applies unless a request has a variable of its name.
    pub variables: Map<String, Value>,
    /// It replaces the forms that were found by rendering.
    pub content_format: Option<ContentFormat>,
}

impl ChatTemplate {
    pub fn apply(&mut self, overrides: &TemplateOverrides) {
        self.constants.extend(overrides.variables.clone());
        // A template that is not Jinja has no source, and reads only lists.
        if let Some(format) = overrides.content_format
            && !self.source.is_empty()
        {
            let forms = ContentForms {
                string: format == ContentFormat::String,
                list: format == ContentFormat::List,
            };
            self.system_forms = forms;
            self.user_forms = forms;
            self.assistant_forms = forms;
        }
    }
}
