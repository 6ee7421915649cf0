//! `#[codelet]`.

mod element;
mod inline;
mod lift;
mod mixed;
mod signature;
mod slice;
mod tile;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, FnArg, ItemFn, Path, Result, Type, parse::Parser};

/// What stands in the attribute's parentheses. A flag is kept as its name, for errors.
#[derive(Default)]
struct Options {
    derivative: Option<Path>,
    overwrites: Option<Path>,
    helper: Option<Path>,
}

impl Options {
    fn parse(tokens: TokenStream) -> Result<Self> {
        let mut options = Self::default();
        let parser = syn::meta::parser(|option| {
            match option.path.get_ident().map(ToString::to_string).as_deref() {
                Some("derivative") => options.derivative = Some(option.value()?.parse()?),
                Some("overwrites") => options.overwrites = Some(option.path),
                Some("helper") => options.helper = Some(option.path),
                _ => {
                    return Err(
                        option.error("the options are `derivative = another_codelet`, `overwrites` and `helper`")
                    );
                }
            }
            Ok(())
        });
        parser.parse2(tokens)?;
        Ok(options)
    }
}

pub fn expand(options: TokenStream, function: ItemFn) -> TokenStream {
    // The plain function stays, so that its callers give no errors of their own.
    Options::parse(options).and_then(|options| expand_kind(&function, &options)).unwrap_or_else(|error| {
        let error = error.into_compile_error();
        let ItemFn { vis, mut sig, .. } = function;
        tile::remove_sizes(&mut sig);
        quote!(#error #[allow(warnings)] #vis #sig { loop {} })
    })
}

fn expand_kind(function: &ItemFn, options: &Options) -> Result<TokenStream> {
    if options.helper.is_some() {
        return match options.derivative.as_ref().or(options.overwrites.as_ref()) {
            Some(other) => Err(Error::new_spanned(other, "a helper is only inlined, and has no other option")),
            None => Ok(inline::inlined(function).into_token_stream()),
        };
    }
    validate(function)?;
    let takes = |accepts: &dyn Fn(&Type) -> bool| {
        function.sig.inputs.iter().any(|argument| matches!(argument, FnArg::Typed(typed) if accepts(&typed.ty)))
    };
    let is = |wanted: &str, ty: &Type| matches!(tile::name_of(ty), Some((name, Some(_))) if name == wanted);
    let takes_slice = takes(&|ty| slice::element_of(ty).is_some());
    // A slice codelet may have a scalar of the user's own type `View`.
    if takes(&|ty| is("ViewMut", ty)) || !takes_slice && takes(&|ty| is("View", ty)) {
        return tile::expand(function, options);
    }
    if let Some(option) = &options.overwrites {
        return Err(Error::new_spanned(option, "only a tile codelet, which takes a `ViewMut<T>`, has this option"));
    }
    if takes_slice {
        slice::expand(function, options.derivative.as_ref())
    } else if signature::takes_handle(&function.sig) {
        let message = "a codelet that takes `Simd` needs slices or views. For a function that codelets call, write \
                       `#[codelet(helper)]`";
        Err(Error::new_spanned(&function.sig.ident, message))
    } else {
        element::expand(function, options.derivative.as_ref())
    }
}

fn validate(function: &ItemFn) -> Result<()> {
    let signature = &function.sig;
    if let Some(receiver) = signature.receiver() {
        return Err(Error::new_spanned(receiver, "a codelet is a free function: pass what it needs as arguments"));
    }
    if signature.asyncness.is_some() || signature.abi.is_some() || !matches!(signature.safety, syn::Safety::Default) {
        return Err(Error::new_spanned(
            signature.fn_token,
            "a codelet is a plain `fn`: not `async`, `unsafe` or `extern`",
        ));
    }
    Ok(())
}

/// The type inside invisible groups and parentheses.
fn unwrapped(wrapped: &Type) -> &Type {
    match wrapped {
        Type::Group(group) => unwrapped(&group.elem),
        Type::Paren(parenthesised) => unwrapped(&parenthesised.elem),
        other => other,
    }
}

/// Whether `candidate` is a lone name that `accepts` takes.
fn is_named(candidate: &Type, accepts: impl Fn(&syn::Ident) -> bool) -> bool {
    matches!(unwrapped(candidate), Type::Path(path) if path.path.get_ident().is_some_and(accepts))
}
