//! Slice codelets: functions of slices and scalars.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{Error, FnArg, Ident, ItemFn, Path, Result, ReturnType, Type, spanned::Spanned};

use super::signature::{argument_name, element_generics, is_handle, linkage, probe, submission};
use super::{inline::inlined, unwrapped};

const MAX_SLICES: usize = 16;

/// The element type of `&[T]` or `&mut [T]`, and whether it is the latter.
pub fn element_of(argument_type: &Type) -> Option<(&Type, bool)> {
    let Type::Reference(reference) = unwrapped(argument_type) else { return None };
    let Type::Slice(slice) = unwrapped(&reference.elem) else { return None };
    Some((&slice.elem, reference.mutability.is_some()))
}

enum Role<'a> {
    Simd,
    Slice { element: &'a Type, writes: bool },
    Scalar(&'a Type),
}

struct Codelet<'a> {
    function: &'a ItemFn,
    /// The function's generics, without the vector handle's.
    generics: syn::Generics,
    arguments: Vec<(Ident, Role<'a>)>,
}

impl<'a> Codelet<'a> {
    fn parse(function: &'a ItemFn) -> Result<Self> {
        let signature = &function.sig;
        if let ReturnType::Type(_, result) = &signature.output {
            let message = "a slice codelet returns nothing: give it a `&mut [T]` to write. For a function that codelets \
                           call, write `#[codelet(helper)]`";
            return Err(Error::new_spanned(result, message));
        }
        let generics = element_generics(signature, "slice")?;
        let mut arguments = Vec::new();
        for (index, argument) in signature.inputs.iter().enumerate() {
            let FnArg::Typed(argument) = argument else { continue };
            let role = match (element_of(&argument.ty), unwrapped(&argument.ty)) {
                (Some((element, writes)), _) => Role::Slice { element, writes },
                (_, handle) if is_handle(handle, signature) => Role::Simd,
                (_, Type::Reference(_)) => {
                    return Err(Error::new_spanned(&argument.ty, "a codelet borrows only slices: pass this by value"));
                }
                (_, scalar) => Role::Scalar(scalar),
            };
            arguments.push((argument_name(argument, index, signature), role));
        }
        let codelet = Self { function, generics, arguments };
        if !codelet.slices().any(|(_, _, writes)| writes) || codelet.slices().count() > MAX_SLICES {
            return Err(Error::new(
                signature.paren_token.span.join(),
                "a slice codelet takes up to 16 slices, of which one at least is `&mut`",
            ));
        }
        Ok(codelet)
    }

    fn slices(&self) -> impl Iterator<Item = (&Ident, &'a Type, bool)> {
        self.arguments.iter().filter_map(|(name, role)| match *role {
            Role::Slice { element, writes } => Some((name, element, writes)),
            _ => None,
        })
    }

    fn scalars(&self) -> (Vec<&Ident>, Vec<&'a Type>) {
        self.arguments
            .iter()
            .filter_map(|(name, role)| if let Role::Scalar(scalar) = role { Some((name, *scalar)) } else { None })
            .unzip()
    }

    /// The function that makes the codelet as a value.
    fn constructor(&self, derivative: Option<&Path>) -> TokenStream {
        let private = quote!(::tilewright::__private);
        let name = &self.function.sig.ident;
        let [cpu, simd, slices] = ["cpu", "simd", "slices"].map(|name| Ident::new(name, Span::mixed_site()));
        let (scalars, scalar_types) = self.scalars();
        let parameters = self.slices().map(|(name, element, writes)| {
            let name = name.to_string();
            let dtype = quote_spanned!(element.span()=> <#element as ::tilewright::Element>::DTYPE);
            quote!(#private::SliceParameter { name: #name, dtype: #dtype, writes: #writes })
        });
        let takes = self.slices().enumerate().map(|(index, (name, element, writes))| {
            let access = if writes { quote!(write) } else { quote!(read) };
            quote!(let #name = #slices.#access::<#element>(#index);)
        });
        let passed = self.arguments.iter().map(|(name, role)| if matches!(role, Role::Simd) { &simd } else { name });
        let call = quote!(#name(#(#passed),*));
        let derivative = match derivative {
            Some(path) => {
                quote_spanned!(path.span()=> ::core::option::Option::Some(::std::boxed::Box::new(#path::__codelet(#(#scalars),*))))
            }
            None => quote!(::core::option::Option::None),
        };
        let text = name.to_string();
        let probes = scalar_types.iter().copied().map(probe);
        let types = self.arguments.iter().filter_map(|(_, role)| match role {
            Role::Simd => None,
            Role::Slice { element, writes } => {
                let borrow = if *writes { "&mut " } else { "&" };
                Some(quote!(::std::format!("{}[{}]", #borrow, <#element as ::tilewright::Element>::DTYPE)))
            }
            Role::Scalar(scalar) => Some(quote!(::std::string::String::from(::core::stringify!(#scalar)))),
        });
        let linkage = linkage(name, quote!(SliceCodelet), &self.generics, &Vec::from_iter(types), &scalar_types);
        let registration = (!self.generics.params.is_empty()).then(|| quote!(Self::register();));
        quote! {
            #linkage

            #[doc(hidden)]
            #[allow(unused_imports, unused_variables, clippy::needless_borrow)]
            pub fn __codelet(#(#scalars: #scalar_types),*) -> #private::SliceCodelet {
                use #private::{Storable as _, Unstorable as _};
                #registration
                #private::SliceCodelet {
                    name: #text,
                    parameters: ::std::vec![#(#parameters),*],
                    identity: Self::__LINKED.0(),
                    scalars: #private::all_stored([#(#probes.encode(&#scalars)),*]),
                    derivative: #derivative,
                    body: ::std::sync::Arc::new(move |#cpu, #slices| {
                        #(#takes)*
                        #private::with_simd!(#cpu, |#simd| #call)
                    }),
                }
            }
        }
    }

    fn vertex(&self) -> TokenStream {
        let parameters = self.arguments.iter().filter_map(|(name, role)| match role {
            Role::Simd => None,
            Role::Slice { element, .. } => {
                Some(quote!(#name: impl ::core::convert::Into<::tilewright::Elements<#element>>))
            }
            Role::Scalar(scalar) => Some(quote!(#name: #scalar)),
        });
        let slices = self.slices().map(|(name, ..)| name);
        let scalars = self.scalars().0;
        quote! {
            /// One call of the codelet, for a compute set. Its `&mut` arguments must be variables.
            pub fn vertex(#(#parameters),*) -> ::tilewright::Vertex {
                ::tilewright::__private::vertex(Self::__codelet(#(#scalars),*), ::std::vec![#(::tilewright::__private::span(#slices.into())),*])
            }
        }
    }

    /// `rows` if the results have the first input's shape, and otherwise `rows_as`.
    fn rows(&self, like_input: bool) -> Option<TokenStream> {
        let inputs: Vec<&Ident> = self.slices().filter(|(_, _, writes)| !writes).map(|(name, ..)| name).collect();
        let first = *inputs.first()?;
        let parameters = self.arguments.iter().filter_map(|(name, role)| match role {
            Role::Slice { element, writes: false } if like_input && name == first => {
                Some(quote!(#name: ::tilewright::Tensor<#element, __Results>))
            }
            Role::Slice { element, writes: false } => {
                Some(quote!(#name: ::tilewright::Tensor<#element, impl ::tilewright::Shape>))
            }
            Role::Scalar(scalar) => Some(quote!(#name: #scalar)),
            _ => None,
        });
        let (outputs, output_types): (Vec<_>, Vec<_>) =
            self.slices().filter(|(_, _, writes)| *writes).map(|(name, element, _)| (name, element)).unzip();
        let (method, doc) = match like_input {
            true => (
                quote!(rows),
                "Calls the codelet on each row of the last axis. The results have the first input's shape, and start as zeros.",
            ),
            false => (quote!(rows_as), "As `rows`, with results whose rows have another length."),
        };
        let private = quote!(::tilewright::__private);
        let scalars = self.scalars().0;
        Some(quote! {
            #[doc = #doc]
            #[track_caller]
            #[allow(unused_parens)]
            pub fn #method<__Results: ::tilewright::Shape>(#(#parameters),*) -> (#(::tilewright::Tensor<#output_types, __Results>),*) {
                let [#(#outputs),*] = #private::map_rows::<__Results, _>(Self::__codelet(#(#scalars),*), &[#(#private::untyped(#inputs)),*], #like_input);
                (#(#private::typed(#outputs)),*)
            }
        })
    }
}

pub fn expand(function: &ItemFn, derivative: Option<&Path>) -> Result<TokenStream> {
    let codelet = Codelet::parse(function)?;
    let visibility = &function.vis;
    let name = &function.sig.ident;
    let (parameters, arguments, bounds) = codelet.generics.split_for_impl();
    let type_names = codelet.generics.type_params().map(|parameter| &parameter.ident);
    let methods =
        [Some(codelet.constructor(derivative)), Some(codelet.vertex()), codelet.rows(true), codelet.rows(false)];
    let doc = format!("The ways to put the codelet `{name}` in a graph.");
    let submission = submission(name, &codelet.generics);
    let function = inlined(function);
    Ok(quote! {
        #submission

        #function

        #[doc = #doc]
        #[allow(non_camel_case_types, dead_code)]
        #visibility struct #name #arguments {
            elements: ::core::marker::PhantomData<(#(#type_names,)*)>,
        }

        #[allow(dead_code, clippy::too_many_arguments)]
        impl #parameters #name #arguments #bounds {
            #(#methods)*
        }
    })
}
