//! Where the pixels of one layout come from, and how they are decoded into its tiles.

use std::sync::Arc;

use blake3::Hash;
use tapetum_media::{Clip, Error, Picture};
use tapetum_models::{Layout, Tile};

/// Some frames of a clip that are encoded together. For most families this is one frame.
#[derive(Clone, Debug)]
pub struct FrameGroup {
    pub clip: Clip,
    /// The clip's own index of each frame, in ascending order.
    pub indices: Arc<[usize]>,
    /// The time of each frame, in seconds.
    pub times: Arc<[f64]>,
}

#[derive(Clone, Debug)]
pub enum Source {
    Picture(Picture),
    Frames(FrameGroup),
}

impl Source {
    /// All that decides the pixels.
    pub fn identity(&self) -> (Hash, &[usize]) {
        match self {
            Self::Picture(picture) => (picture.hash(), &[]),
            Self::Frames(group) => (group.clip.hash(), &group.indices),
        }
    }

    /// Whether a child process decodes it, which may take as long as that one's limit allows.
    pub fn may_be_slow(&self) -> bool {
        match self {
            Self::Picture(picture) => picture.needs_child(),
            Self::Frames(_) => true,
        }
    }

    /// Whether one pass through a clip can decode `earlier` and then this.
    pub fn follows(&self, earlier: &Self) -> bool {
        let (Self::Frames(earlier), Self::Frames(later)) = (earlier, self) else {
            return false;
        };
        earlier.clip.hash() == later.clip.hash() && earlier.indices.last() <= later.indices.first()
    }
}

/// Decodes one picture, or groups of frames each of which follows the one before. `take` gets the
/// tiles of each as soon as they are cut, and returns whether to go on.
pub fn decode(
    inputs: &[(Source, Arc<Layout>)],
    mut take: impl FnMut(Vec<Tile>) -> bool,
) -> Result<(), Error> {
    let clip = match &inputs[0] {
        (Source::Picture(picture), layout) => {
            take(layout.cut(picture.decode()?));
            return Ok(());
        }
        (Source::Frames(group), _) => &group.clip,
    };
    let indices = inputs.iter().flat_map(|(source, _)| source.identity().1);
    let indices: Vec<usize> = indices.copied().collect();
    tracing::debug!("decoding {} frame(s) of a clip", indices.len());
    let mut frames = clip.frames(&indices);
    for (source, layout) in inputs {
        let mut group = Vec::new();
        for _ in source.identity().1 {
            let missing = || Error::Damaged("a frame is missing".to_owned());
            group.push(layout.cut(frames.next().ok_or_else(missing)??));
        }
        if !take(Tile::of_group(group)) {
            break;
        }
    }
    Ok(())
}
