//! The macros. This crate is internal: programs depend on `tilewright`.

mod braces;
mod codelet;
mod graph;
mod method;
mod module;
mod program;
mod shape;

use proc_macro::TokenStream;
use quote::quote;
use syn::{Error, parse_macro_input, punctuated::Punctuated};

/// Makes a kernel of a function.
///
/// An **element codelet** takes and gives `f32`, integers and `bool`. It can then be called on plain values, on tensors
/// and from other codelets, and it has vector code and a derivative. A **slice codelet** takes `&[T]`, `&mut [T]` and
/// scalars, and gains `name::rows`, `name::rows_as` and `name::vertex`. A **tile codelet** takes the views of
/// `tilewright::tile`, and gains `name::call` and `name::update`.
///
/// | Option | What it does |
/// |---|---|
/// | `derivative = other` | Names the codelet that gives the gradient |
/// | `overwrites` | Spares a tile codelet the zeroing of its results and its scratch memory |
/// | `helper` | Inlines a function that codelets call with the `Simd` handle, and makes no kernel of it |
#[proc_macro_attribute]
pub fn codelet(options: TokenStream, function: TokenStream) -> TokenStream {
    codelet::expand(options.into(), parse_macro_input!(function)).into()
}

/// Marks a function of tensors, so that `cargo check` reports a wrong size in its `flatten`, `reshape` or `concat`.
///
/// The body stays ordinary Rust. For methods, put it on their `impl` block. With generics other than `Dim` and `Float`,
/// those errors come from `cargo build` instead.
#[proc_macro_attribute]
pub fn graph(options: TokenStream, item: TokenStream) -> TokenStream {
    graph::expand(options.into(), parse_macro_input!(item)).into()
}

/// Makes a function that adds a program to a graph: upload the tensor arguments, run the body, download the result.
///
/// The new function takes a `&Graph` and then the arguments that are not tensors. A tensor argument is one whose
/// type is written with `Tensor`; one behind an alias or a reference is passed through.
#[proc_macro_attribute]
pub fn program(options: TokenStream, function: TokenStream) -> TokenStream {
    program::expand(options.into(), parse_macro_input!(function)).into()
}

/// Makes a struct of modules a module. `#[module(skip)]` marks a field that is not one.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(item: TokenStream) -> TokenStream {
    module::expand(&parse_macro_input!(item)).unwrap_or_else(Error::into_compile_error).into()
}

/// A tensor type: `Tensor![f32; B, 784, {N}]`. A number or a braced constant is a size, and the rest are `Dim` types.
#[proc_macro]
#[allow(non_snake_case)]
pub fn Tensor(input: TokenStream) -> TokenStream {
    let shape::TensorType { element, shape } = parse_macro_input!(input);
    quote!(::tilewright::Tensor<#element, #shape>).into()
}

/// A shape type, written as in `Tensor!`: `Shape![B, 784]`.
#[proc_macro]
#[allow(non_snake_case)]
pub fn Shape(input: TokenStream) -> TokenStream {
    let shape = parse_macro_input!(input as shape::ShapeType);
    quote!(#shape).into()
}

/// Declares dimensions whose sizes are known only at run time: `dim!(pub Batch, Time)`.
///
/// Each is a struct that holds a size. Pass `Batch(32)` to `Graph::bind`, or as an argument of a `#[program]`.
#[proc_macro]
pub fn dim(input: TokenStream) -> TokenStream {
    let names = parse_macro_input!(input with Punctuated::<shape::NamedDim, syn::Token![,]>::parse_terminated);
    let names = names.iter();
    quote!(#(#names)*).into()
}

/// A step that runs the given steps in order.
#[proc_macro]
pub fn sequence(input: TokenStream) -> TokenStream {
    let steps = parse_macro_input!(input with Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated);
    let steps = steps.iter();
    quote!(::tilewright::Step::sequence([#(::tilewright::Step::clone(&#steps)),*])).into()
}

/// An error at the options of an attribute that takes none.
fn refuse_options(attribute: &str, options: &proc_macro2::TokenStream) -> Option<proc_macro2::TokenStream> {
    (!options.is_empty())
        .then(|| Error::new_spanned(options, format!("`#[{attribute}]` takes no options")).into_compile_error())
}
