//! Compile-time checks of inferred sizes, with messages that print the numbers.

use std::marker::PhantomData;

use super::{Shape, dim::Term};
use crate::Tensor;

/// Text that a const function can build.
#[derive(Clone, Copy)]
pub struct Message {
    bytes: [u8; 256],
    length: usize,
}

impl Message {
    const EMPTY: Self = Self { bytes: [0; _], length: 0 };

    const fn text(mut self, text: &str) -> Self {
        let mut index = 0;
        while index < text.len() && self.length + text.len() <= self.bytes.len() {
            self.bytes[self.length + index] = text.as_bytes()[index];
            index += 1;
        }
        self.length += index;
        self
    }

    const fn number(self, number: usize) -> Self {
        let leading = if number >= 10 { self.number(number / 10) } else { self };
        leading.text("0123456789".split_at(number % 10).1.split_at(1).0)
    }

    /// The factors, and the product of their numbers if there are several.
    const fn product(mut self, terms: &[Term]) -> Self {
        let mut index = 0;
        while index < terms.len() {
            let Term { factor, unknowns, name } = terms[index];
            self = self.text(if index > 0 { "×" } else { "" });
            self = match (factor, unknowns) {
                (_, 1) => self.number(factor),
                (1, _) => self.text(name),
                _ => self.number(factor).text("×").text(name),
            };
            index += 1;
        }
        match product(terms) {
            _ if terms.is_empty() => self.number(1),
            Term { factor, unknowns: 1, .. } if terms.len() > 1 => self.text(" = ").number(factor),
            _ => self,
        }
    }
}

const fn product(terms: &[Term]) -> Term {
    match terms {
        [] => Term::constant(1),
        [first, rest @ ..] => first.times(product(rest)),
    }
}

const fn differ(a: Term, b: Term) -> bool {
    a.is_like(b) && a.factor != b.factor
}

/// The two lists without the terms that they share at their start and end.
const fn differing<'a>(a: &'a [Term], b: &'a [Term]) -> (&'a [Term], &'a [Term]) {
    const fn same(a: &Term, b: &Term) -> bool {
        a.factor == b.factor && a.unknowns == b.unknowns && a.unknowns != 0
    }
    match (a, b) {
        ([x, a @ ..], [y, b @ ..]) if same(x, y) && !a.is_empty() && !b.is_empty() => differing(a, b),
        ([a @ .., x], [b @ .., y]) if same(x, y) && !a.is_empty() && !b.is_empty() => differing(a, b),
        _ => (a, b),
    }
}

/// A comparison of sizes.
pub trait Check {
    /// What is wrong, if that can be told at compile time.
    const FAULT: Option<Message>;
}

impl Check for () {
    const FAULT: Option<Message> = None;
}

pub struct Flatten<From, To>(PhantomData<(From, To)>);

impl<From: Shape, To: Shape> Check for Flatten<From, To> {
    const FAULT: Option<Message> = match (From::TERMS, To::TERMS) {
        (Some([_, from @ ..]), Some([_, to @ ..])) if differ(product(from), product(to)) => {
            Some(Message::EMPTY.text("flatten: ").product(from).text(", but the next layer expects ").product(to))
        }
        _ => None,
    };
}

pub struct Reshape<From, To>(PhantomData<(From, To)>);

impl<From: Shape, To: Shape> Check for Reshape<From, To> {
    const FAULT: Option<Message> = match (From::TERMS, To::TERMS) {
        (Some(from), Some(to)) if differ(product(from), product(to)) => {
            let (from, to) = differing(from, to);
            Some(
                Message::EMPTY.text("reshape: the tensor has ").product(from).text(", but the result has ").product(to),
            )
        }
        _ => None,
    };
}

pub struct Concat<const AXIS: usize, First, Second, To>(PhantomData<(First, Second, To)>);

impl<const AXIS: usize, First: Shape, Second: Shape, To: Shape> Check for Concat<AXIS, First, Second, To> {
    const FAULT: Option<Message> = match (First::TERMS, Second::TERMS, To::TERMS) {
        (Some(first), Some(second), Some(to)) => concat_fault(AXIS, first, second, to),
        _ => None,
    };
}

const fn concat_fault(axis: usize, first: &[Term], second: &[Term], to: &[Term]) -> Option<Message> {
    let start = Message::EMPTY.text("concat: ");
    let mut index = 0;
    if first.len() != second.len() {
        return Some(start.text("the ranks are ").number(first.len()).text(" and ").number(second.len()));
    }
    while index < first.len() {
        let a = first[index];
        let b = second[index];
        if index != axis && differ(a, b) {
            return Some(
                start.text("axis ").number(index).text(" has the sizes ").product(&[a]).text(" and ").product(&[b]),
            );
        }
        let sum = Term { factor: a.factor.saturating_add(b.factor), ..a };
        if index == axis && a.is_like(b) && differ(sum, to[index]) {
            let sum = start.product(&[a]).text(" + ").product(&[b]).text(" = ").product(&[sum]);
            return Some(sum.text(", but the next layer expects ").product(&[to[index]]));
        }
        index += 1;
    }
    None
}

/// Carries a check out of the closure in which `#[graph]` infers it.
pub struct Marker<C>(PhantomData<C>);

impl<C> Clone for Marker<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for Marker<C> {}

impl<C: Check> Marker<C> {
    /// A marker whose check is yet to be inferred.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(PhantomData)
    }

    /// Panics if the check fails. In a const context, that is a compile error with the check's message.
    #[track_caller]
    pub const fn verify(self) {
        if let Some(Message { bytes, length }) = &C::FAULT
            && let Ok(text) = str::from_utf8(bytes.split_at(*length).0)
        {
            panic!("{}", text);
        }
    }
}

/// A value whose type picks an implementation: method resolution tries `Probe` before `&Probe`.
pub struct Probe<'a, X>(pub &'a X);

/// Gives a marker the check for a call on a tensor.
pub trait LinkShapes<T, S> {
    /// For `flatten`.
    fn link_flatten<R>(&self, _: &Tensor<T, R>, _: Marker<Flatten<S, R>>) {}
    /// For `reshape`, `unflatten` and `merge`.
    fn link_reshape<R>(&self, _: &Tensor<T, R>, _: Marker<Reshape<S, R>>) {}
    /// For `concat`.
    fn link_concat<const AXIS: usize, O, R>(
        &self,
        _: &Tensor<T, O>,
        _: &Tensor<T, R>,
        _: Marker<Concat<AXIS, S, O, R>>,
    ) {
    }
}

impl<T, S> LinkShapes<T, S> for Probe<'_, Tensor<T, S>> {}
impl<T, S> LinkShapes<T, S> for Probe<'_, &Tensor<T, S>> {}

/// Gives a marker no check, for a method of the same name on anything else.
pub trait LinkNothing {
    /// For `flatten`.
    fn link_flatten<R>(&self, _: &R, _: Marker<()>) {}
    /// For `reshape`, `unflatten` and `merge`.
    fn link_reshape<R>(&self, _: &R, _: Marker<()>) {}
    /// For `concat`.
    fn link_concat<const AXIS: usize, O, R>(&self, _: &O, _: &R, _: Marker<()>) {}
}

impl<X> LinkNothing for &Probe<'_, X> {}

/// What no type is. Its message is the error for a constant that stands where a dimension should.
#[diagnostic::on_unimplemented(
    message = "a constant in a shape needs braces",
    label = "write `{{NAME}}` in place of `NAME`, as in `Tensor![f32; {{N}}, 10]`"
)]
pub trait InBraces {}

impl Probe<'_, usize> {
    /// It cannot be called: the name is that of a constant.
    pub fn refuse_constant<Name: InBraces>(&self, _: Name) {}
}

/// The fallback that method resolution finds for any other name.
pub trait NoConstant {
    /// Does nothing.
    fn refuse_constant<Name>(&self, _: Name) {}
}

impl<X> NoConstant for Probe<'_, X> {}
