//! What a request says about its pictures: their number in its texts, and their size settings.

use serde_json::Value;
use tapetum_engine::PictureOptions;
use tapetum_models::LayoutOptions;

use super::call::Call;
use super::settings::Dialect;
use super::unsupported;
use crate::field::Field;
use crate::service::{MAX_SPLITS, Result};

const MAX_TILES: usize = 256;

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
    const KNOWN: [&str; 7] = [
        "size",
        "min_pixels",
        "max_pixels",
        "do_image_splitting",
        "max_dynamic_patch",
        "max_slice_nums",
        "num_crops",
    ];
    let size = kwargs.get("size");
    for (field, known) in [
        (kwargs, &KNOWN[..]),
        (&size, &["longest_edge", "shortest_edge"]),
    ] {
        if let Some((key, _)) = field
            .object()?
            .into_iter()
            .flatten()
            .find(|(key, value)| !known.contains(&key.as_str()) && !value.is_null())
        {
            let key: String = key.chars().take(60).collect();
            return Err(field.get(&key).error(format!(
                "is not implemented for any family here; there are: {}",
                known.join(", ")
            )));
        }
    }
    let number = |field: Field<'_>| field.count(1..=1 << 30);
    Ok(LayoutOptions {
        longest_edge: number(size.get("longest_edge"))?.or(base.longest_edge),
        shortest_edge: number(size.get("shortest_edge"))?.or(base.shortest_edge),
        min_pixels: number(kwargs.get("min_pixels"))?.or(base.min_pixels),
        max_pixels: number(kwargs.get("max_pixels"))?.or(base.max_pixels),
        do_image_splitting: kwargs
            .get("do_image_splitting")
            .boolean()?
            .or(base.do_image_splitting),
        max_dynamic_patch: kwargs
            .get("max_dynamic_patch")
            .count(1..=MAX_TILES)?
            .or(base.max_dynamic_patch),
        max_slice_nums: kwargs
            .get("max_slice_nums")
            .count(1..=MAX_TILES)?
            .or(base.max_slice_nums),
        num_crops: kwargs
            .get("num_crops")
            .count(1..=MAX_TILES)?
            .or(base.num_crops),
        ..base
    })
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
