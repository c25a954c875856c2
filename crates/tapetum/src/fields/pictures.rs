//! What a request says about all its media: how they are read, and their size.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tapetum_models::{OptionKind, processor_options};

use super::media_io::{MediaIoFields, MediaIoKwargs};
use crate::json::{FieldError, FieldResult, Whole, Within};
use crate::service::MediaOptions;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PictureFields {
    /// Settings of the model's processor, under their names in `transformers`.
    #[schemars(schema_with = "kwargs_schema")]
    mm_processor_kwargs: Option<Map<String, Value>>,
    /// Each picture takes its largest layout that costs no more than this.
    max_image_tokens: Option<Whole<1>>,
    /// How files are read: which pages of a document, and which frames of a clip.
    #[schemars(with = "Option<MediaIoFields>")]
    media_io_kwargs: Option<Value>,
}

/// The families declare their options, whose names have a dot for each level.
fn kwargs_schema(_: &mut SchemaGenerator) -> Schema {
    let mut kwargs = json!({"type": ["object", "null"]});
    for option in processor_options() {
        let mut schema = &mut kwargs;
        for key in option.name.split('.') {
            schema = &mut schema["properties"][key];
        }
        *schema = match option.kind {
            OptionKind::Flag => json!({"type": "boolean"}),
            OptionKind::Count { max } => json!({"type": "integer", "minimum": 1, "maximum": max}),
            OptionKind::Rate { max } => {
                json!({"type": "number", "exclusiveMinimum": 0, "maximum": max})
            }
        };
    }
    kwargs.try_into().unwrap_or(json_schema!(true))
}

impl PictureFields {
    /// The request's own settings, on top of the service's `defaults`.
    pub fn options(&self, defaults: &MediaOptions) -> FieldResult<MediaOptions> {
        let mut options = defaults.clone();
        if let Some(sent) = &self.media_io_kwargs {
            let kwargs = MediaIoKwargs::read(sent).within("media_io_kwargs")?;
            kwargs.apply_to(&mut options);
        }
        let pictures = &mut options.pictures;
        if let Some(kwargs) = &self.mm_processor_kwargs {
            let layout = pictures.layout.clone().with_kwargs(kwargs);
            pictures.layout = layout
                .map_err(|error| FieldError::new(&error.key, error.complaint))
                .within("mm_processor_kwargs")?;
        }
        if let Some(tokens) = self.max_image_tokens {
            pictures.max_tokens = Some(tokens.count());
        }
        Ok(options)
    }
}
