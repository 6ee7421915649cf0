//! Which keys a query sees. Positions and masks alone decide what is skipped, so no result depends on the tiles.

use std::ops::Range;

use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{Result, View, fail};

use super::{Masks, PANEL, Settings};

/// Exporters hide a key by adding the lowest float to its score. A term below the first of these leaves it no weight
/// beside a key whose term is above the second.
const HIDING_TERM: f32 = -1e30;
const SHOWING_TERM: f32 = -1e20;

/// Queries count from the first of a call.
#[derive(Clone, Copy)]
pub(super) struct Visibility<'a> {
    pub masks: Masks<'a>,
    /// Where query 0 stands among the keys.
    first_position: usize,
    /// How many keys are in use.
    length: usize,
    is_causal: bool,
    window: Option<usize>,
}

impl<'a> Visibility<'a> {
    /// `live` holds the position of the sequence's first query and the number of its keys, or else has no row. The
    /// call starts at `first_query`, and there is room for so many `keys`.
    pub fn new(
        settings: &Settings,
        masks: Masks<'a>,
        live: View<i64>,
        first_query: usize,
        keys: usize,
    ) -> Result<Self> {
        let [start, length] = if live.rows() == 0 { [0, keys as i64] } else { [live[[0, 0]], live[[0, 1]]] };
        let Ok(start) = u32::try_from(start) else {
            fail!(Input, "the first query's position is {start}, but must be from 0 to {}", u32::MAX);
        };
        let Some(length) = usize::try_from(length).ok().filter(|&length| length <= keys) else {
            fail!(Input, "a sequence is said to have {length} keys, but there are {keys}");
        };
        let first_position = first_query.saturating_add(start as usize);
        Ok(Self { masks, first_position, length, is_causal: settings.is_causal, window: settings.window })
    }

    /// How many keys are in use.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The keys that a query's position lets it see.
    #[inline(always)]
    pub fn keys_of(&self, query: usize) -> Range<usize> {
        let after = self.first_position.saturating_add(query + 1);
        let end = if self.is_causal { self.length.min(after) } else { self.length };
        self.window.map_or(0, |window| after.saturating_sub(window).min(end))..end
    }

    /// The same for any of several queries.
    pub fn keys_of_any(&self, queries: &Range<usize>) -> Range<usize> {
        self.keys_of(queries.start).start..self.keys_of(queries.end - 1).end
    }

    /// The part of `keys` that these queries need. Both start at a panel, and it ends at a whole vector or with `keys`.
    pub fn needed(&self, queries: &Range<usize>, keys: Range<usize>) -> Range<usize> {
        let seen = self.keys_of_any(queries);
        let mut start = keys.start.max(seen.start);
        let mut end = keys.end.min(seen.end);
        let is_hidden = |keys: Range<usize>| self.is_hidden(queries, keys);
        while start < end && is_hidden(start.max((end - 1) / MAX_LANES * MAX_LANES)..end) {
            end = (end - 1) / MAX_LANES * MAX_LANES;
        }
        while start < end && is_hidden(start..end.min((start + 1).next_multiple_of(PANEL))) {
            start = (start + 1).next_multiple_of(PANEL);
        }
        let needed =
            if start < end { start / PANEL * PANEL..keys.end.min(end.next_multiple_of(MAX_LANES)) } else { 0..0 };
        let is_trimmed = start > keys.start.max(seen.start) || end < keys.end.min(seen.end);
        if is_trimmed && !self.all_see_something(queries) { keys } else { needed }
    }

    /// The rows of a mask that these queries have. One serves for all if it is only repeated.
    fn distinct_rows<T: tilewright_runtime::Element>(mask: View<T>, queries: &Range<usize>) -> Range<usize> {
        if mask.stride() == 0 { queries.start..queries.start + 1 } else { queries.clone() }
    }

    /// Whether the masks hide all these keys from all these queries.
    fn is_hidden(&self, queries: &Range<usize>, keys: Range<usize>) -> bool {
        let Masks { mask, terms, .. } = self.masks;
        // A fold has no early exit, so it becomes vector code.
        if terms.rows() > 0 {
            let hides = |row: &[f32]| row.iter().fold(true, |all, &term| all & (term < HIDING_TERM));
            Self::distinct_rows(terms, queries).rev().all(|query| hides(&terms.row(query)[keys.clone()]))
        } else if mask.rows() > 0 {
            let hides = |row: &[u8]| row.iter().fold(0, |any, flag| any | flag) == 0;
            Self::distinct_rows(mask, queries).rev().all(|query| hides(&mask.row(query)[keys.clone()]))
        } else {
            false
        }
    }

    /// A softmax of nothing but hiding terms is not zero, so then none of them may be skipped.
    fn all_see_something(&self, queries: &Range<usize>) -> bool {
        let terms = self.masks.terms;
        let sees = |query: usize| terms.row(query)[self.keys_of(query)].iter().any(|&term| term > SHOWING_TERM);
        terms.rows() == 0 || queries.clone().all(sees)
    }
}
