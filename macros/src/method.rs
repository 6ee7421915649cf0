//! Methods as free functions, since an item inside a method cannot name `self` or `Self`.

use proc_macro2::{Group, Spacing, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{FnArg, Generics, Ident, ImplItemFn, ItemFn, PathArguments, Type, TypePath, parse_quote};

/// `generics` and `owner` are those of the `impl` block.
pub fn as_function(method: &ImplItemFn, generics: &Generics, owner: &Type) -> Option<ItemFn> {
    let (Type::Path(TypePath { path, qself: None, .. }), None) = (owner, &generics.where_clause) else { return None };
    // This spelling serves both as a type and in an expression.
    let mut owner = path.clone();
    for segment in &mut owner.segments {
        if let PathArguments::AngleBracketed(arguments) = &mut segment.arguments {
            arguments.colon2_token = Some(Default::default());
        }
    }
    let mut signature = method.sig.clone();
    let block = &method.block;
    if let Some(FnArg::Receiver(receiver)) = signature.inputs.first() {
        let name = Ident::new("__self", receiver.self_token.span);
        signature.inputs[0] = match &*receiver.to_token_stream().to_string().replace(' ', "") {
            "self" => parse_quote!(#name: Self),
            "&self" => parse_quote!(#name: &Self),
            "&mutself" => parse_quote!(#name: &mut Self),
            _ => return None,
        };
    }
    signature.generics.params.extend(generics.params.iter().cloned());
    syn::parse2(without_self(quote!(#signature #block), &owner)?).ok()
}

fn without_self(tokens: TokenStream, owner: &syn::Path) -> Option<TokenStream> {
    let mut tokens = tokens.into_iter().peekable();
    let mut result = TokenStream::new();
    while let Some(token) = tokens.next() {
        let starts_path = matches!(tokens.peek(), Some(TokenTree::Punct(next)) if next.as_char() == ':' && next.spacing() == Spacing::Joint);
        match token {
            TokenTree::Ident(word) if word == "self" && !starts_path => {
                Ident::new("__self", word.span()).to_tokens(&mut result);
            }
            TokenTree::Ident(word) if word == "Self" => owner.to_tokens(&mut result),
            TokenTree::Literal(text) if text.to_string().contains("{self") => return None,
            TokenTree::Group(group) => {
                let mut inner = Group::new(group.delimiter(), without_self(group.stream(), owner)?);
                inner.set_span(group.span());
                inner.to_tokens(&mut result);
            }
            other => other.to_tokens(&mut result),
        }
    }
    Some(result)
}
