//! Explains the error for a constant that stands in a shape without braces.
//!
//! `Tensor!` cannot tell a constant's name from a type's, and the compiler only says that it expected a type. But
//! `#[graph]` and `#[program]` can add items. So they look each name up as a value, and refuse it if that is a `usize`.

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{ToTokens, quote_spanned};
use syn::{GenericParam, Generics};

/// The items that refuse the constants among the bare names in the shapes of `function`.
pub fn constant_checks(function: &impl ToTokens, generics: &[&Generics]) -> TokenStream {
    let mut names = Vec::new();
    find_names(function.to_token_stream(), &mut names);
    let check = |name: Ident| {
        let mut parameters = generics.iter().flat_map(|generics| &generics.params);
        let parameter = parameters.find(|parameter| match parameter {
            GenericParam::Type(own) => own.ident == name,
            GenericParam::Const(own) => own.ident == name,
            GenericParam::Lifetime(_) => false,
        });
        match parameter {
            Some(GenericParam::Const(_)) => {
                let message = format!("a constant in a shape needs braces: write `{{{name}}}`");
                syn::Error::new(name.span(), message).into_compile_error()
            }
            Some(_) => TokenStream::new(),
            // The outer constant stands in for a name that is no value. The module's own names hide it.
            None => quote_spanned! {name.span()=>
                #[allow(warnings, clippy::all, clippy::pedantic)]
                const _: () = {
                    const #name: () = ();
                    let _ = || {
                        use self::*;
                        use ::tilewright::__private::NoConstant as _;
                        ::tilewright::__private::Probe(&#name).refuse_constant(#name);
                    };
                };
            },
        }
    };
    names.into_iter().map(check).collect()
}

/// Collects the dimensions of each `Tensor!` and `Shape!` that are one name in capitals, as constants have.
fn find_names(tokens: TokenStream, names: &mut Vec<Ident>) {
    let tokens = Vec::from_iter(tokens);
    for (index, token) in tokens.iter().enumerate() {
        let TokenTree::Group(group) = token else { continue };
        let inner = Vec::from_iter(group.stream());
        let mut parts = inner.split(|token| matches!(token, TokenTree::Punct(mark) if ",;".contains(mark.as_char())));
        match &tokens[..index] {
            [.., TokenTree::Ident(name), TokenTree::Punct(_)] if name == "Tensor" => drop(parts.next()),
            [.., TokenTree::Ident(name), TokenTree::Punct(_)] if name == "Shape" => {}
            _ => {
                find_names(group.stream(), names);
                continue;
            }
        }
        for part in parts {
            if let [TokenTree::Ident(name)] = part
                && name.to_string().contains(char::is_uppercase)
                && !name.to_string().contains(char::is_lowercase)
                && !names.contains(name)
            {
                names.push(name.clone());
            }
        }
    }
}
