//! `#[codelet]`.

mod element;
mod lift;
mod slice;

use proc_macro2::TokenStream;
use syn::{Error, FnArg, ItemFn, Path, Result, Type, parse::Parser};

pub fn expand(options: TokenStream, function: ItemFn) -> TokenStream {
    let takes_slice =
        |argument: &FnArg| matches!(argument, FnArg::Typed(typed) if slice::element_of(&typed.ty).is_some());
    let expansion = derivative(options).and_then(|derivative| {
        validate(&function)?;
        match function.sig.inputs.iter().any(takes_slice) {
            true => slice::expand(&function, derivative.as_ref()),
            false => element::expand(&function, derivative.as_ref()),
        }
    });
    // The plain function stays, so that its callers give no errors of their own.
    expansion.unwrap_or_else(|error| {
        let error = error.into_compile_error();
        let ItemFn { vis, sig, .. } = &function;
        quote::quote!(#error #[allow(warnings)] #vis #sig { loop {} })
    })
}

fn derivative(options: TokenStream) -> Result<Option<Path>> {
    let mut derivative = None;
    let parser = syn::meta::parser(|option| {
        if !option.path.is_ident("derivative") {
            return Err(option.error("the only option is `derivative = another_codelet`"));
        }
        derivative = Some(option.value()?.parse()?);
        Ok(())
    });
    parser.parse2(options)?;
    Ok(derivative)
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
