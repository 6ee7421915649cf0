//! `#[graph]`: brings the checks of inferred sizes forward to `cargo check`.
//!
//! A const assertion in a generic function fires only when code is generated. So the body is repeated in a closure
//! inside a `const _`, with stand-ins for the generics. There, inference gives each call's shapes to the type of a
//! marker, and a const function on the marker compares them.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Expr, GenericArgument, GenericParam, Ident, ImplItem, Item, ItemFn, ItemImpl};
use syn::{TypeParamBound, Visibility, parse_quote_spanned};

use crate::{braces::constant_checks, method::as_function, shape::NamedDim};

pub fn expand(options: TokenStream, mut item: Item) -> TokenStream {
    let mut errors = crate::refuse_options("graph", &options).unwrap_or_default();
    let prepend =
        |block: &mut Block, checks: TokenStream| block.stmts.insert(0, syn::Stmt::Item(Item::Verbatim(checks)));
    match &mut item {
        Item::Fn(function) => {
            let checks = size_checks(function);
            let constants = constant_checks(function, &[&function.sig.generics]);
            prepend(&mut function.block, quote!(#constants #checks));
        }
        // In a trait's implementation, `Self::Output` needs the trait.
        Item::Impl(ItemImpl { trait_: Some(_), .. }) => {}
        Item::Impl(ItemImpl { generics, self_ty, items, .. }) => {
            for item in items {
                if let ImplItem::Fn(method) = item {
                    let checks = as_function(method, generics, self_ty).and_then(|function| size_checks(&function));
                    let constants = constant_checks(method, &[generics, &method.sig.generics]);
                    prepend(&mut method.block, quote!(#constants #checks));
                }
            }
        }
        other => {
            let error = syn::Error::new_spanned(other, "`#[graph]` goes on a function, or on an `impl` block");
            errors.extend(error.into_compile_error());
        }
    }
    quote!(#errors #item)
}

/// The item that checks the function's shapes, for the top of its body. It is `None` if the body has nothing to check,
/// or cannot be repeated outside the function.
pub fn size_checks(function: &ItemFn) -> Option<TokenStream> {
    let signature = &function.sig;
    let needs_its_context = mentions(function.to_token_stream(), &["self", "Self", "impl"]);
    if needs_its_context || signature.asyncness.is_some() || signature.generics.where_clause.is_some() {
        return None;
    }
    let stand_ins = signature.generics.params.iter().map(stand_in).collect::<Option<Vec<_>>>()?;
    let mut body = function.block.clone();
    let mut calls = Calls::default();
    calls.visit_block_mut(&mut body);
    let markers = &calls.markers;
    let inputs = &signature.inputs;
    let output = &signature.output;
    let checks = calls.markers.iter().zip(&calls.spans).map(|(marker, span)| {
        let verify = Ident::new("verify", *span);
        quote_spanned!(*span=> #marker.#verify();)
    });
    // The endless loop makes the copy unreachable, so that the borrow checker ignores how it handles receivers.
    (!markers.is_empty()).then(|| {
        quote! {
            #[allow(warnings, clippy::all, clippy::pedantic)]
            const _: () = {
                use ::tilewright::__private::{LinkNothing as _, LinkShapes as _};
                #(#stand_ins)*
                #(let #markers = ::tilewright::__private::Marker::new();)*
                let _ = |#inputs| #output {
                    loop {}
                    #body
                };
                #(#checks)*
            };
        }
    })
}

fn mentions(tokens: TokenStream, words: &[&str]) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(word) => words.iter().any(|wanted| word == wanted),
        TokenTree::Group(group) => mentions(group.stream(), words),
        _ => false,
    })
}

fn stand_in(parameter: &GenericParam) -> Option<TokenStream> {
    let GenericParam::Type(parameter) = parameter else { return None };
    let (1, Some(TypeParamBound::Trait(bound))) = (parameter.bounds.len(), parameter.bounds.first()) else {
        return None;
    };
    let name = parameter.ident.clone();
    match bound.path.segments.last()?.ident.to_string().as_str() {
        "Dim" => Some(NamedDim { attributes: Vec::new(), visibility: Visibility::Inherited, name }.into_token_stream()),
        "Float" => Some(quote!(type #name = f32;)),
        _ => None,
    }
}

#[derive(Default)]
struct Calls {
    markers: Vec<Ident>,
    spans: Vec<Span>,
}

impl VisitMut for Calls {
    // A nested item cannot see the markers.
    fn visit_item_mut(&mut self, _: &mut Item) {}
    fn visit_expr_const_mut(&mut self, _: &mut syn::ExprConst) {}

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        visit_mut::visit_expr_mut(self, expr);
        let Expr::MethodCall(call) = expr else { return };
        let method = &call.method;
        let turbofish = &call.turbofish;
        let span = call.method.span();
        let hidden = Span::mixed_site().located_at(span);
        let [receiver, other, result] = ["receiver", "other", "result"].map(|name| Ident::new(name, hidden));
        let marker = format_ident!("marker_{}", self.markers.len(), span = hidden);
        let axis = turbofish.as_ref().and_then(|turbofish| turbofish.args.first());
        let (arguments, setup, link) = match (method.to_string().as_str(), call.args.first(), axis) {
            ("flatten", None, _) => (None, None, quote!(link_flatten(&#result, #marker))),
            ("reshape" | "unflatten" | "merge", None, _) => (None, None, quote!(link_reshape(&#result, #marker))),
            ("concat", Some(argument), Some(GenericArgument::Const(axis @ Expr::Lit(_)))) if call.args.len() == 1 => (
                Some(&other),
                Some(quote!(let #other = #argument;)),
                quote!(link_concat::<#axis, _, _>(&#other, &#result, #marker)),
            ),
            _ => return,
        };
        let original = &call.receiver;
        *expr = parse_quote_spanned!(span=> ({
            let #receiver = &(#original);
            #setup
            let #result = (*#receiver).#method #turbofish(#arguments);
            (&::tilewright::__private::Probe(#receiver)).#link;
            #result
        }));
        self.markers.push(marker);
        self.spans.push(span);
    }
}
