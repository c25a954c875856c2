//! Log-probabilities as vLLM reports them.

use tapetum_engine::Score;

/// JSON has no infinity, so a token that is impossible gets this.
const LOWEST_LOGPROB: f32 = -9999.0;

pub fn finite_logprob(logprob: f32) -> f64 {
    logprob.max(LOWEST_LOGPROB).into()
}

pub struct RankedToken {
    pub id: u32,
    pub logprob: f64,
    /// The likeliest token has rank 1.
    pub rank: usize,
}

/// The token that stands at a position, and then the likeliest others.
pub fn ranked_tokens(token: u32, score: &Score) -> impl Iterator<Item = RankedToken> {
    let actual = RankedToken {
        id: token,
        logprob: finite_logprob(score.logprob),
        rank: score.rank,
    };
    let ranks = score.top.iter().zip(1..);
    let likeliest = ranks.map(|(&(id, logprob), rank)| RankedToken {
        id,
        logprob: finite_logprob(logprob),
        rank,
    });
    std::iter::once(actual).chain(likeliest.filter(move |other| other.id != token))
}
