//! Pictures and clips are never shrunk silently: a reply says so in a field, and in a header.

use axum::http::HeaderMap;
use schemars::JsonSchema;
use serde::Serialize;
use tapetum_engine::Prompt;

/// Replies flatten it into their own fields.
#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct Shrinking {
    /// The budget that `--fit-images` has given each picture, if the prompt did not fit otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    images_shrunk_to_tokens: Option<usize>,
    /// The most frames that it has taken from each clip, if shrinking them was not enough.
    #[serde(skip_serializing_if = "Option::is_none")]
    videos_cut_to_frames: Option<usize>,
}

impl Shrinking {
    pub fn of(prompt: &Prompt) -> Self {
        Self::of_last([prompt])
    }

    /// Of several prompts, it describes the last that has been shrunk.
    pub fn of_last<'a>(prompts: impl IntoIterator<Item = &'a Prompt>) -> Self {
        prompts
            .into_iter()
            .fold(Self::default(), |earlier, prompt| Self {
                images_shrunk_to_tokens: prompt.shrunk_to().or(earlier.images_shrunk_to_tokens),
                videos_cut_to_frames: prompt.frames_to_fit().or(earlier.videos_cut_to_frames),
            })
    }

    pub fn headers(self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(budget) = self.images_shrunk_to_tokens {
            headers.insert("x-images-shrunk-to-tokens", budget.into());
        }
        if let Some(frames) = self.videos_cut_to_frames {
            headers.insert("x-videos-cut-to-frames", frames.into());
        }
        headers
    }
}
