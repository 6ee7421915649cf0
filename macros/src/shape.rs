//! `Tensor!`, `Shape!` and `dim!`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::{Attribute, Block, Ident, LitInt, Result, Token, Type, Visibility, spanned::Spanned, token::Brace};

const MAX_RANK: usize = 6;

pub struct ShapeType(Vec<TokenStream>);

impl Parse for ShapeType {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let dims: Vec<TokenStream> = input.parse_terminated(parse_dim, Token![,])?.into_iter().collect();
        match dims.get(MAX_RANK) {
            Some(extra) => {
                Err(syn::Error::new_spanned(extra, "a shape has at most 6 dimensions; use `AnyShape` for more"))
            }
            None => Ok(Self(dims)),
        }
    }
}

fn parse_dim(input: ParseStream<'_>) -> Result<TokenStream> {
    let size = if input.peek(LitInt) {
        input.parse::<LitInt>()?.into_token_stream()
    } else if input.peek(Brace) {
        input.parse::<Block>()?.into_token_stream()
    } else {
        return Ok(input.parse::<Type>()?.into_token_stream());
    };
    if !input.is_empty() && !input.peek(Token![,]) {
        return Err(input.error("put a computed size in braces, as in `{4 * N}`, or write `Times<4, D>`"));
    }
    Ok(quote_spanned!(size.span()=> ::tilewright::Const<#size>))
}

impl ToTokens for ShapeType {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let dims = &self.0;
        tokens.extend(quote!((#(#dims,)*)));
    }
}

pub struct TensorType {
    pub element: Type,
    pub shape: ShapeType,
}

impl Parse for TensorType {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let element = input.parse()?;
        if !input.is_empty() && input.parse::<Token![;]>().is_err() {
            return Err(input.error("write `;` between the element type and the shape, as in `Tensor![f32; 2, 3]`"));
        }
        Ok(Self { element, shape: input.parse()? })
    }
}

pub struct NamedDim {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub name: Ident,
}

impl Parse for NamedDim {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        Ok(Self { attributes: input.call(Attribute::parse_outer)?, visibility: input.parse()?, name: input.parse()? })
    }
}

impl ToTokens for NamedDim {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self { attributes, visibility, name } = self;
        let text = name.to_string();
        tokens.extend(quote! {
            #(#attributes)*
            #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
            #visibility struct #name(#[doc = "The size."] pub usize);

            impl ::tilewright::__private::SealedDim for #name {}

            impl ::tilewright::Dim for #name {
                const TERM: ::tilewright::__private::Term = ::tilewright::__private::Term::named(#text);

                fn size(sizes: &::tilewright::__private::Sizes) -> ::core::result::Result<usize, ::std::string::String> {
                    sizes.of::<Self>(#text)
                }
            }

            impl ::tilewright::NamedDim for #name {
                fn value(self) -> usize {
                    self.0
                }

                fn __with_value(size: usize) -> Self {
                    Self(size)
                }
            }
        });
    }
}
