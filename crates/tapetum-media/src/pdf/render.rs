//! Renders a page on white, or says why it would not look as it should.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning, TransformExt};
use hayro::hayro_syntax::page::Page;
use hayro::kurbo::Affine;
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::vello_cpu::{Pixmap, RasterizerSettings, RenderContext, Resources, TargetInit};
use hayro::{RenderCache, RenderSettings};

use super::audit::{DAMAGED_IMAGE, audit};
use super::overlay::overlay;
use crate::error::Error;
use crate::size::Size;

/// Returns rows of RGB. The page fills `size` exactly, as it does in PDFium.
pub fn render(page: &Page<'_>, size: Size) -> Result<Vec<u8>, Error> {
    let (width, height) = page.render_dimensions();
    let scale = Affine::scale_non_uniform(
        size.width as f64 / f64::from(width),
        size.height as f64 / f64::from(height),
    );
    let transform = scale * page.initial_transform(true).to_kurbo();
    let mut context = RenderContext::new(size.width as u16, size.height as u16);
    let small_fault = draw(page, &mut context, transform)?;
    if let Some(overlay) = overlay(page) {
        draw(&overlay.pages()[0], &mut context, transform)?;
    }
    let values = rasterize(context);
    match small_fault {
        Some(fault) if values.iter().all(|&value| value == u8::MAX) => {
            Err(Error::Damaged(fault.into()))
        }
        _ => Ok(values),
    }
}

/// Returns a small fault of the page, if it has one.
fn draw(
    page: &Page<'_>,
    context: &mut RenderContext,
    transform: Affine,
) -> Result<Option<&'static str>, Error> {
    let findings = audit(page)?;
    let has_lost_image = Arc::new(AtomicBool::new(false));
    let report = has_lost_image.clone();
    let settings = InterpreterSettings {
        font_resolver: findings.fonts.resolver()?,
        warning_sink: Arc::new(move |warning| {
            report.fetch_or(
                matches!(warning, InterpreterWarning::ImageDecodeFailure),
                Relaxed,
            );
        }),
        ..InterpreterSettings::default()
    };
    // With a cache of its own, a page's pixels do not depend on the pages before it.
    let cache = RenderCache::new();
    hayro::render_into(
        page,
        &cache,
        &settings,
        &RenderSettings::default(),
        context,
        transform,
    );
    if has_lost_image.load(Relaxed) {
        return Err(Error::Damaged(DAMAGED_IMAGE.into()));
    }
    Ok(findings.small_fault)
}

fn rasterize(mut context: RenderContext) -> Vec<u8> {
    context.flush();
    let mut pixmap = Pixmap::new(context.width(), context.height());
    let settings = RasterizerSettings {
        target_init: TargetInit::Clear(WHITE),
        ..RasterizerSettings::default()
    };
    context.render_with(&mut pixmap, &mut Resources::default(), settings);
    drop(context);
    let pixels = pixmap.data().iter();
    let pixels: Vec<[u8; 3]> = pixels.map(|pixel| [pixel.r, pixel.g, pixel.b]).collect();
    pixels.into_flattened()
}
