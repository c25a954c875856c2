//! What a request says about its pictures: their number in its texts, and their size settings.

use serde_json::Value;
use tapetum_engine::PictureOptions;
use tapetum_models::LayoutOptions;

use super::call::Call;
use super::settings::Dialect;
use super::unsupported;
use crate::field::Field;
use crate::service::{MAX_SPLITS, Result};

/// TGI's dialect splits every text of a conversation, so their pictures are limited together, before that is done.
pub fn check_markdown(conversation: &Field<'_>, dialect: Dialect) -> Result<()> {
    fn count(value: &Value) -> usize {
        match value {
            Value::String(text) => text.matches("![](").count(),
            Value::Array(items) => items.iter().map(count).sum(),
            Value::Object(entries) => entries.values().map(count).sum(),
            _ => 0,
        }
    }
    if dialect == Dialect::Tgi && count(conversation.value) > MAX_SPLITS {
        return Err(conversation.error(format!("has more than {MAX_SPLITS} pictures; send fewer")));
    }
    Ok(())
}

/// `mm_processor_kwargs`, on top of `base`.
pub fn read_layout_options(kwargs: &Field<'_>, base: LayoutOptions) -> Result<LayoutOptions> {
    let Some(object) = kwargs.object()? else {
        return Ok(base);
    };
    base.with_kwargs(object)
        .map_err(|error| kwargs.get(&error.key).error(error.complaint))
}

/// A request's own settings, on top of the server's.
pub fn read_options(call: &Call, fields: &Field<'_>) -> Result<PictureOptions> {
    let base = &call.app.service.settings.pictures;
    unsupported::check_media_io(&fields.get("media_io_kwargs"))?;
    Ok(PictureOptions {
        layout: read_layout_options(&fields.get("mm_processor_kwargs"), base.layout.clone())?,
        max_tokens: fields
            .get("max_image_tokens")
            .count(1..=usize::MAX)?
            .or(base.max_tokens),
        fit: base.fit,
    })
}
