//! What a request says about the size of all its pictures.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tapetum_engine::PictureOptions;
use tapetum_models::{OptionKind, processor_options};

use super::unsupported::OtherFields;
use crate::json::{FieldError, FieldResult, Whole, Within};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PictureFields {
    /// Settings of the model's processor, under their names in `transformers`.
    #[schemars(schema_with = "kwargs_schema")]
    mm_processor_kwargs: Option<Map<String, Value>>,
    /// Each picture takes its largest layout that costs no more than this.
    max_image_tokens: Option<Whole<1>>,
    /// Only the defaults are accepted.
    media_io_kwargs: Option<MediaIoKwargs>,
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
        };
    }
    kwargs.try_into().unwrap_or(json_schema!(true))
}

/// vLLM's settings for decoding media. Only those of pictures matter, since other media are refused.
#[derive(Deserialize, JsonSchema)]
struct MediaIoKwargs {
    image: Option<Map<String, Value>>,
    #[serde(flatten)]
    _other: OtherFields,
}

fn check_image_io(settings: &Map<String, Value>) -> FieldResult<()> {
    for (key, value) in settings {
        let is_default = match key.as_str() {
            "rgba_background_color" => *value == json!([255, 255, 255]),
            "image_mode" => value == "RGB",
            "image_backend" => value == "pil",
            _ => false,
        };
        if !is_default {
            return Err(FieldError::unimplemented(key));
        }
    }
    Ok(())
}

impl PictureFields {
    /// The request's own settings, on top of the service's `defaults`.
    pub fn options(&self, defaults: &PictureOptions) -> FieldResult<PictureOptions> {
        if let Some(kwargs) = &self.media_io_kwargs
            && let Some(settings) = &kwargs.image
        {
            check_image_io(settings).within("media_io_kwargs.image")?;
        }
        let mut options = defaults.clone();
        if let Some(kwargs) = &self.mm_processor_kwargs {
            let layout = options.layout.with_kwargs(kwargs);
            options.layout = layout
                .map_err(|error| FieldError::new(&error.key, error.complaint))
                .within("mm_processor_kwargs")?;
        }
        if let Some(tokens) = self.max_image_tokens {
            options.max_tokens = Some(tokens.count());
        }
        Ok(options)
    }
}
