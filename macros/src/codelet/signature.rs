//! What the signatures of slice and tile codelets have in common: the `Simd` handle, scalars and stored names.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::{Error, GenericParam, Generics, Ident, Pat, PatType, Result, Signature, Type, TypeParamBound};

use super::{is_named, unwrapped};

fn has_simd_bound<'a>(bounds: impl IntoIterator<Item = &'a TypeParamBound>) -> bool {
    let is_simd = |bound: &syn::TraitBound| bound.path.segments.last().is_some_and(|last| last.ident == "Simd");
    bounds.into_iter().any(|bound| matches!(bound, TypeParamBound::Trait(bound) if is_simd(bound)))
}

/// Whether `candidate` is the type of the vector handle in this signature.
pub fn is_handle(candidate: &Type, signature: &Signature) -> bool {
    match unwrapped(candidate) {
        Type::ImplTrait(bounds) => has_simd_bound(&bounds.bounds),
        other => is_named(other, |name| {
            signature
                .generics
                .type_params()
                .any(|parameter| parameter.ident == *name && has_simd_bound(&parameter.bounds))
        }),
    }
}

pub fn takes_handle(signature: &Signature) -> bool {
    signature.inputs.iter().any(|input| matches!(input, syn::FnArg::Typed(typed) if is_handle(&typed.ty, signature)))
}

/// The function's generics, without the vector handle's.
pub fn element_generics(signature: &Signature, kind: &str) -> Result<Generics> {
    let mut generics = signature.generics.clone();
    for parameter in std::mem::take(&mut generics.params) {
        match parameter {
            GenericParam::Type(handle) if has_simd_bound(&handle.bounds) => {}
            GenericParam::Type(_) => generics.params.push(parameter),
            other => {
                let message = format!("a {kind} codelet may be generic only over element types and `Simd`");
                return Err(Error::new_spanned(other, message));
            }
        }
    }
    Ok(generics)
}

/// What the generated code calls the argument at this index.
pub fn argument_name(argument: &PatType, index: usize, signature: &Signature) -> Ident {
    match &*argument.pat {
        // An argument must not hide the function that the generated code calls.
        Pat::Ident(pattern) if pattern.ident == signature.ident => {
            let mut name = pattern.ident.clone();
            name.set_span(Span::mixed_site());
            name
        }
        Pat::Ident(pattern) => pattern.ident.clone(),
        _ => format_ident!("argument_{index}", span = Span::mixed_site()),
    }
}

/// The value whose methods store a scalar of this type, or find that it cannot be stored.
pub fn probe(scalar: &Type) -> TokenStream {
    quote!((&::tilewright::__private::Scalar::<#scalar>(::core::marker::PhantomData)))
}

/// The items by which a saved program finds a codelet. `types` are expressions for the names of its arguments' types.
pub fn linkage(
    name: &Ident,
    kind: TokenStream,
    generics: &Generics,
    types: &[TokenStream],
    scalars: &[&Type],
) -> TokenStream {
    let private = quote!(::tilewright::__private);
    let text = name.to_string();
    let probes = scalars.iter().copied().map(probe);
    let stored = Ident::new("stored", Span::mixed_site());
    let register = (!generics.params.is_empty()).then(|| {
        quote! {
            /// Lets a saved program that uses the codelet with these types be loaded.
            pub fn register() {
                Self::__LINKED.register();
            }
        }
    });
    quote! {
        #register

        #[doc(hidden)]
        #[allow(unused_imports, unused_mut, unused_variables, clippy::needless_borrow)]
        pub const __LINKED: #private::Linked<#private::#kind> = #private::Linked(
            || #private::Identity::new(#text, &[#(#types),*], ::core::module_path!()),
            |#stored| {
                use #private::{Storable as _, Unstorable as _};
                let mut #stored = #stored.iter();
                ::core::option::Option::Some(Self::__codelet(#(#probes.decode(#stored.next()?)?),*))
            },
        );
    }
}

/// Lists a codelet with the linker, unless it is generic.
pub fn submission(name: &Ident, generics: &Generics) -> Option<TokenStream> {
    generics.params.is_empty().then(|| quote!(::tilewright::__private::inventory::submit!(#name::__LINKED);))
}
