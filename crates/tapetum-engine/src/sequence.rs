//! One answer in the making.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use blake3::Hash;
use tapetum_kernels::{Draw, Edits, PAGE_TOKENS, PagedRun};
use tapetum_models::{Batch, FeatureRows, ModelSpec};
use tokio::sync::mpsc::UnboundedSender;

use crate::beams::{Beam, Search};
use crate::key::key;
use crate::pictures::{Order, PictureQueue, Ticket};
use crate::prompt::PlacedPicture;
use crate::sampling::{self, TokenCounts};
use crate::scheduler::{PageKey, Work};
use crate::speculation::Drafter;
use crate::text::TextStream;
use crate::{Error, Event, Finish, Grammar, Request, Score, Start, Token};

pub struct Submission {
    pub request: Request,
    pub events: UnboundedSender<Result<Event, Error>>,
    /// The most tokens in an answer.
    pub limit: usize,
    pub arrived: Instant,
}

/// What the choices of one request have in common.
pub struct Shared {
    pub submission: Submission,
    pub spec: Arc<ModelSpec>,
    salt: Hash,
    shares_pages: bool,
    picture_keys: Vec<Hash>,
    queued: OnceCell<Duration>,
    failed: Cell<bool>,
    pub search: RefCell<Search>,
}

impl Shared {
    pub fn send(&self, event: Event) {
        // A request whose receiver has gone is removed before the next step.
        let _ = self.submission.events.send(Ok(event));
    }

    pub fn fail(&self, error: Error) {
        self.failed.set(true);
        let _ = self.submission.events.send(Err(error));
    }
}

/// A sequence's row in a step that was started before the token of that row had reached the host.
#[derive(Clone, Copy)]
pub struct RowAhead {
    pub row: usize,
    /// Of the token, in its sequence.
    pub index: usize,
    /// The page that the token's keys and values went to.
    pub page: u32,
}

#[derive(Clone)]
pub struct Sequence {
    pub shared: Rc<Shared>,
    pub choice: usize,
    /// The prompt, then the answer.
    pub tokens: Vec<u32>,
    page_keys: Vec<PageKey>,
    /// Which rotary frequencies its tokens have.
    stretch: usize,
    /// For each picture, held only while its slots are still to be computed.
    tickets: Vec<Option<Arc<Ticket>>>,
    progress: (usize, usize),
    pub prompt_scores: Vec<Score>,
    counts: TokenCounts,
    text: TextStream,
    grammar: Option<Grammar>,
    pub drafter: Drafter,
    pub beam: Beam,
    pub ahead: Option<RowAhead>,
    pub finished: bool,
}

impl Sequence {
    pub fn new(submission: Submission, spec: Arc<ModelSpec>, shares_pages: bool) -> Self {
        let request = &submission.request;
        let (salt, tokens) = (blake3::hash(request.cache_salt.as_bytes()), request.prompt.tokens.clone());
        let key = |placed: &PlacedPicture| key(salt, (placed.picture.hash(), &placed.layout));
        let picture_keys: Vec<Hash> = request.prompt.pictures.iter().map(key).collect();
        let mut sequence = Self {
            choice: 0,
            page_keys: Vec::new(),
            stretch: 0,
            tickets: vec![None; picture_keys.len()],
            progress: (0, 0),
            prompt_scores: Vec::new(),
            counts: TokenCounts::new(&request.sampling, &tokens),
            text: TextStream::default(),
            grammar: request.grammar.clone(),
            drafter: Drafter::new(),
            beam: Beam::default(),
            ahead: None,
            finished: false,
            tokens,
            shared: Rc::new(Shared {
                submission,
                spec,
                salt,
                shares_pages,
                picture_keys,
                queued: OnceCell::new(),
                failed: Cell::new(false),
                search: RefCell::default(),
            }),
        };
        sequence.key_full_pages();
        sequence
    }

    /// Another choice of the same request, from the same point on.
    pub fn with_choice(&self, choice: usize) -> Self {
        Self { choice, ..self.clone() }
    }

    pub fn request(&self) -> &Request {
        &self.shared.submission.request
    }

    pub fn answer(&self) -> &[u32] {
        &self.tokens[self.request().prompt.tokens.len()..]
    }

    pub fn is_over(&self) -> bool {
        self.finished || self.shared.failed.get() || self.shared.submission.events.is_closed()
    }

    fn stretch_at(&self, length: usize) -> usize {
        self.shared.spec.decoder().stretch(self.request().prompt.tokens.len(), length)
    }

    /// A page's key covers the key before it, its tokens and their stretch, and each picture that reaches into it, with its place.
    fn key_full_pages(&mut self) {
        let stretch = self.stretch_at(self.tokens.len());
        if std::mem::replace(&mut self.stretch, stretch) != stretch {
            self.page_keys.clear();
        }
        while self.shared.shares_pages && (self.page_keys.len() + 1) * PAGE_TOKENS <= self.tokens.len() {
            let page = self.page_keys.len() * PAGE_TOKENS..(self.page_keys.len() + 1) * PAGE_TOKENS;
            let spans = self.request().prompt.pictures.iter().map(PlacedPicture::reach).zip(&self.shared.picture_keys);
            let pictures: Vec<_> = spans
                .filter(|(span, _)| !overlap(span, &page).is_empty())
                .map(|(span, key)| (span.start..span.end.min(page.end), key))
                .collect();
            let before = *self.page_keys.last().unwrap_or(&self.shared.salt);
            self.page_keys.push(key(before, (&self.tokens[page], pictures, stretch)));
        }
    }

    /// Asks for the features that are needed from token `computed` on, and lets the others go.
    pub fn attend_to_pictures(&mut self, computed: Option<usize>, mut queue: Option<&mut PictureQueue>) {
        let shared = Rc::clone(&self.shared);
        let (prompt, mut tiles) = (&shared.submission.request.prompt, 0);
        for (index, (placed, ticket)) in prompt.pictures.iter().zip(&mut self.tickets).enumerate() {
            let Some(queue) = queue.as_mut().filter(|_| computed.is_some_and(|computed| computed < placed.reach().end))
            else {
                (*ticket, tiles) = (None, tiles + placed.cost.tiles);
                continue;
            };
            let ticket = ticket.get_or_insert_with(|| {
                let (picture, layout) = (placed.picture.clone(), Arc::clone(&placed.layout));
                queue.request(Order { picture, layout, salt: shared.salt, key: shared.picture_keys[index] })
            });
            tiles += ticket.tiles_done.load(Relaxed);
            if let Some(Err(problem)) = ticket.result.get() {
                return shared.fail(Error::picture(index, problem));
            }
        }
        if let Some(tokens) = computed.filter(|_| self.answer().is_empty()) {
            shared.queued.get_or_init(|| shared.submission.arrived.elapsed());
            if std::mem::replace(&mut self.progress, (tiles, tokens)) != (tiles, tokens) {
                shared.send(Event::Progress { tiles, tokens });
            }
        }
    }

    pub fn add_to_batch<'a>(&'a self, tokens: Range<usize>, pages: &'a [u32], batch: &mut Batch<'a>) {
        let (prompt, first_row) = (&self.request().prompt, batch.positions.len());
        batch.runs.push(PagedRun { rows: first_row..first_row + tokens.len(), start: tokens.start, pages });
        batch.tokens.extend(self.tokens.iter().chain(&self.drafter.tokens).skip(tokens.start).take(tokens.len()));
        batch.positions.extend(tokens.clone().map(|index| prompt.position(index)));
        batch.stretches.resize(batch.positions.len(), self.stretch);
        batch
            .visible
            .extend(tokens.clone().map(|index| index..prompt.two_way_span(index).map_or(index + 1, |span| span.end)));
        for (placed, ticket) in prompt.pictures.iter().zip(&self.tickets) {
            let Some(Ok(tiles)) = ticket.as_ref().and_then(|ticket| ticket.result.get()) else { continue };
            for run in &placed.runs {
                let slots = overlap(&run.tokens, &tokens);
                if !slots.is_empty() {
                    let row = first_row + slots.start - tokens.start;
                    let first = run.first_row + slots.start - run.tokens.start;
                    batch.features.push(FeatureRows {
                        rows: row..row + slots.len(),
                        features: &tiles[run.tile],
                        first,
                    });
                }
            }
        }
    }

    /// The first token whose logits are still wanted.
    pub fn first_wanted_logits(&self) -> usize {
        if self.may_skip() { self.tokens.len() - 1 } else { self.prompt_scores.len() }
    }

    /// Does nothing the second time, which comes if a first beam is set back.
    pub fn announce_start(&mut self, cached_tokens: usize) {
        if self.beam.candidates.is_some() {
            return;
        }
        let (prompt_scores, queued) =
            (std::mem::take(&mut self.prompt_scores), self.shared.queued.get().copied().unwrap_or_default());
        self.shared.send(Event::Start(Start {
            cached_tokens: cached_tokens.min(self.tokens.len() - 1),
            prompt_scores,
            queued,
        }));
    }

    /// Everything that comes before the temperature, for the next token.
    pub fn edits(&mut self) -> Result<Edits, Error> {
        let Request { sampling, stopping, .. } = self.request();
        let mut ruled_out = Vec::new();
        if self.answer().len() < stopping.min_tokens {
            ruled_out.extend(&stopping.tokens);
            if !stopping.ignore_end_tokens {
                ruled_out.extend(&self.shared.spec.end_tokens);
            }
        }
        let vocabulary = self.shared.spec.decoder().vocabulary;
        let mut edits = sampling.edits(&self.counts, self.answer(), ruled_out.into_iter(), vocabulary);
        if let Some(grammar) = &mut self.grammar {
            grammar.restrict(&mut edits.allowed, vocabulary.div_ceil(32))?;
        }
        Ok(edits)
    }

    /// The random number of a choice's next token.
    pub fn uniform(&self, choice: usize) -> f64 {
        sampling::uniform(self.request().sampling.seed, choice, self.answer().len())
    }

    /// How its next token is drawn from a row of logits.
    pub fn next_draw(&mut self, row: u32) -> Result<Draw, Error> {
        let edits = self.edits()?;
        let Request { sampling, scoring, .. } = self.request();
        Ok(Draw {
            row,
            given: None,
            edits,
            filters: sampling.filters(),
            uniform: self.uniform(self.choice),
            top: scoring.answer,
            scores_processed: scoring.processed,
        })
    }

    /// Whether the answer ends with its next token at the latest.
    pub fn is_at_last_token(&self) -> bool {
        self.answer().len() + 1 >= self.shared.submission.limit
    }

    /// Whether all that has been computed stays valid when it gains a token.
    pub fn keeps_stretch(&self) -> bool {
        self.stretch_at(self.tokens.len() + 1) == self.stretch
    }

    /// Adds a token to the answer, and applies the stop rules.
    pub fn append(&mut self, id: u32, score: Option<Score>) -> Result<Token, Error> {
        self.tokens.push(id);
        self.counts.record(id);
        self.key_full_pages();
        let complete = self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.accept(id))?;

        let (Shared { spec, submission, .. }, length) = (&*self.shared, self.answer().len());
        let stopping = &submission.request.stopping;
        let ended = (!stopping.ignore_end_tokens && spec.end_tokens.contains(&id)).then_some(Finish::End);
        let stopped = ended.or(stopping.tokens.contains(&id).then_some(Finish::StopToken(id)));
        let skipped = stopping.skip_special_tokens.map_or(spec.hides(id), |skip| skip && spec.tokenizer.is_special(id));
        // A special token that is left out of the text can still be named as a stop text.
        let named = stopping
            .texts
            .iter()
            .find(|stop| skipped && length > stopping.min_tokens && *stop == spec.tokenizer.name(id));
        let bytes =
            if skipped || stopped.is_some() && !stopping.keep_stop_token { &[] } else { spec.tokenizer.bytes(id) };
        let (mut text, stop) =
            self.text.push(bytes, &stopping.texts, length > stopping.min_tokens, stopping.keep_stop_text);

        let finish = stopped.or(stop.or(named).cloned().map(Finish::StopText));
        let finish =
            finish.or(complete.then_some(Finish::End)).or((length >= submission.limit).then_some(Finish::Length));
        self.finished = finish.is_some();
        if self.finished {
            text += &self.text.flush();
        }
        Ok(Token { choice: self.choice, id, text, score, finish })
    }

    pub fn draft(&mut self, gained: usize) {
        let room = (self.shared.submission.limit - self.answer().len()).saturating_sub(1);
        self.drafter.update(&self.tokens, gained, room);
        // Past a change of stretch, a draft's logits would be those of the wrong frequencies.
        if self.stretch_at(self.tokens.len() + self.drafter.tokens.len()) != self.stretch {
            self.drafter.tokens.clear();
        }
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Work for Sequence {
    fn length(&self) -> usize {
        self.tokens.len()
    }

    fn draft_length(&self) -> usize {
        self.drafter.tokens.len()
    }

    fn page_key(&self, page: usize) -> Option<PageKey> {
        self.page_keys.get(page).copied()
    }

    fn version(&self) -> usize {
        self.stretch
    }

    fn may_skip(&self) -> bool {
        self.request().scoring.prompt.is_none() || !self.answer().is_empty()
    }

    fn ready_until(&self, first: usize) -> usize {
        let pending = |(placed, ticket): &(&PlacedPicture, &Option<Arc<Ticket>>)| {
            first < placed.reach().end
                && !ticket.as_ref().is_some_and(|ticket| matches!(ticket.result.get(), Some(Ok(_))))
        };
        let waiting_for = self.request().prompt.pictures.iter().zip(&self.tickets).find(pending);
        waiting_for.map_or(self.tokens.len(), |(placed, _)| placed.span.start.max(first))
    }

    fn indivisible(&self, token: usize) -> Option<Range<usize>> {
        self.request().prompt.two_way_span(token)
    }
}
