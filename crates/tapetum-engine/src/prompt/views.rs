//! Shows a person what the model sees of a prompt's pictures and clips.

use tapetum_models::View;

use super::tokenized::{PlacedPicture, Prompt};
use crate::error::Error;
use crate::pictures::Source;

pub struct MediumView {
    pub view: View,
    /// A frame has its time in its clip.
    pub seconds: Option<f64>,
}

impl Prompt {
    /// Decodes the medium that has this `index` in [`Prompt::picture_costs`], and blocks meanwhile.
    /// Of a clip it shows at most `most_frames`, which are spread evenly over the sampled ones.
    pub fn views(&self, index: usize, most_frames: usize) -> Result<Vec<MediumView>, Error> {
        let blame = |problem| Error::undecodable(self.media[index].name, problem);
        let is_part_of_it = |placed: &&PlacedPicture| placed.medium == index;
        let mut clip = None;
        let mut frames = Vec::new();
        let mut views = Vec::new();
        let mut add = |more: Vec<View>, seconds| {
            views.extend(more.into_iter().map(|view| MediumView { view, seconds }));
        };
        for PlacedPicture { source, layout, .. } in self.pictures.iter().filter(is_part_of_it) {
            match source {
                Source::Picture(picture) => {
                    add(layout.views(picture.decode().map_err(blame)?), None)
                }
                Source::Frames(group) => {
                    clip = Some(&group.clip);
                    for (&index, &seconds) in group.indices.iter().zip(&*group.times) {
                        frames.push((index, seconds, layout));
                    }
                }
            }
        }
        if let Some(clip) = clip {
            let count = most_frames.min(frames.len());
            let shown = (0..count).map(|step| frames[step * frames.len() / count]);
            let indices: Vec<usize> = shown.clone().map(|(index, ..)| index).collect();
            for ((_, seconds, layout), pixels) in shown.zip(clip.frames(&indices)) {
                add(layout.views(pixels.map_err(blame)?), Some(seconds));
            }
        }
        Ok(views)
    }
}
