//! Tile codelets: functions of views, scratch memory and scalars.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{Error, Expr, FnArg, GenericArgument, Ident, ItemFn, PatType, PathArguments, Result, ReturnType, Type};

use super::signature::{argument_name, element_generics, is_handle, linkage, probe, submission};
use super::{Options, inline::inlined, unwrapped};

const MAX_VIEWS: usize = 32;

/// The last name of a type's path, with its first generic argument that is no lifetime.
pub fn name_of(candidate: &Type) -> Option<(String, Option<&GenericArgument>)> {
    let Type::Path(path) = unwrapped(candidate) else { return None };
    let last = path.path.segments.last()?;
    let argument = match &last.arguments {
        PathArguments::AngleBracketed(arguments) => {
            arguments.args.iter().find(|argument| !matches!(argument, GenericArgument::Lifetime(_)))
        }
        _ => None,
    };
    Some((last.ident.to_string(), argument))
}

enum Role<'a> {
    Simd,
    Multiplier,
    /// With the rank of the grid.
    Point(&'a GenericArgument),
    View {
        element: &'a GenericArgument,
        writes: bool,
    },
    /// Packed memory has no element type.
    Scratch {
        element: Option<&'a GenericArgument>,
        size: Box<[Expr; 2]>,
    },
    Scalar {
        ty: &'a Type,
        is_borrowed: bool,
    },
}

impl<'a> Role<'a> {
    fn of(argument: &'a PatType, signature: &syn::Signature) -> Result<Self> {
        let refuse = |message: &str| Err(Error::new_spanned(&argument.ty, message));
        let (name, generic) = name_of(&argument.ty).unwrap_or_default();
        let size = argument.attrs.iter().find(|attribute| attribute.path().is_ident("size"));
        let scratch = |element| match size {
            Some(size) => {
                let parts = size.parse_args_with(Punctuated::<Expr, syn::Token![,]>::parse_terminated)?;
                let size = Vec::from_iter(parts)
                    .try_into()
                    .map_err(|_| Error::new_spanned(size, "write `#[size(rows, columns)]`"))?;
                Ok(Self::Scratch { element, size })
            }
            None => refuse("scratch memory needs a size: write `#[size(rows, columns)]` before this argument"),
        };
        let role = match (name.as_str(), generic, unwrapped(&argument.ty)) {
            _ if is_handle(&argument.ty, signature) => Self::Simd,
            ("Multiplier", None, _) => Self::Multiplier,
            ("Point", Some(rank), _) => Self::Point(rank),
            ("View" | "ViewMut", Some(element), _) => Self::View { element, writes: name == "ViewMut" },
            ("Scratch", Some(element), _) => return scratch(Some(element)),
            ("Packed", None, _) => return scratch(None),
            ("View" | "ViewMut" | "Scratch", None, _) => {
                return refuse(&format!("name the elements' type, as in `{name}<f32>`"));
            }
            (_, _, Type::Reference(reference)) => match name_of(&reference.elem).unwrap_or_default().0.as_str() {
                _ if matches!(unwrapped(&reference.elem), Type::Slice(_)) => {
                    return refuse("a tile codelet takes views, not slices: write `View<T>` or `ViewMut<T>`");
                }
                "View" | "ViewMut" | "Scratch" | "Packed" => {
                    return refuse("a view is a borrow already: take it by value");
                }
                _ if reference.mutability.is_some() => {
                    return refuse("all grid points share a scalar, so it cannot change: write to a `ViewMut<T>`");
                }
                _ => Self::Scalar { ty: &reference.elem, is_borrowed: true },
            },
            (_, _, ty) => Self::Scalar { ty, is_borrowed: false },
        };
        match size {
            Some(size) => Err(Error::new_spanned(size, "only a `Scratch<T>` or a `Packed` has a `#[size]`")),
            None => Ok(role),
        }
    }
}

struct Codelet<'a> {
    function: &'a ItemFn,
    generics: syn::Generics,
    arguments: Vec<(Ident, Role<'a>)>,
}

fn dtype(element: &GenericArgument) -> TokenStream {
    quote_spanned!(element.span()=> <#element as ::tilewright::__private::Element>::DTYPE)
}

impl<'a> Codelet<'a> {
    fn parse(function: &'a ItemFn) -> Result<Self> {
        let signature = &function.sig;
        if let ReturnType::Type(_, result) = &signature.output
            && name_of(result).is_none_or(|(name, _)| name != "Result")
        {
            let message = "a tile codelet returns nothing, or `Result`: give it a `ViewMut<T>` to write. For a function \
                           that codelets call, write `#[codelet(helper)]`";
            return Err(Error::new_spanned(result, message));
        }
        let mut arguments = Vec::new();
        for (index, argument) in signature.inputs.iter().enumerate() {
            let FnArg::Typed(argument) = argument else { continue };
            arguments.push((argument_name(argument, index, signature), Role::of(argument, signature)?));
        }
        let codelet = Self { function, generics: element_generics(signature, "tile")?, arguments };
        if !codelet.views().any(|(_, _, writes)| writes) || codelet.views().count() > MAX_VIEWS {
            let message = "a tile codelet takes up to 32 views, of which one at least is a `ViewMut<T>`";
            return Err(Error::new(signature.paren_token.span.join(), message));
        }
        Ok(codelet)
    }

    fn views(&self) -> impl Iterator<Item = (&Ident, &'a GenericArgument, bool)> {
        self.arguments.iter().filter_map(|(name, role)| match *role {
            Role::View { element, writes } => Some((name, element, writes)),
            _ => None,
        })
    }

    fn scalars(&self) -> (Vec<&Ident>, Vec<&'a Type>) {
        let scalar = |role: &Role<'a>| if let Role::Scalar { ty, .. } = *role { Some(ty) } else { None };
        self.arguments.iter().filter_map(|(name, role)| Some((name, scalar(role)?))).unzip()
    }

    /// The rank of the grid, if the function takes its point.
    fn rank(&self) -> Option<&'a GenericArgument> {
        self.arguments.iter().find_map(|(_, role)| if let Role::Point(rank) = *role { Some(rank) } else { None })
    }

    /// Statements that bind each scalar as the function takes it.
    fn bind_scalars(&self) -> TokenStream {
        let names = self.scalars().0;
        let by_value =
            self.arguments.iter().filter(|(_, role)| matches!(role, Role::Scalar { is_borrowed: false, .. }));
        let copies = by_value.map(|(name, _)| quote!(let #name = ::core::clone::Clone::clone(#name);));
        quote!(let (#(#names,)*) = &self.scalars; #(#copies)*)
    }

    fn constructor(&self) -> TokenStream {
        let private = quote!(::tilewright::__private);
        let (scalars, scalar_types) = self.scalars();
        let types = self.arguments.iter().filter_map(|(_, role)| match role {
            Role::View { element, writes } => {
                let kind = if *writes { "ViewMut" } else { "View" };
                let dtype = dtype(element);
                Some(quote!(::std::format!("{}<{}>", #kind, #dtype)))
            }
            Role::Point(rank) => Some(quote!(::std::format!("Point<{}>", #rank))),
            Role::Scalar { ty, .. } => Some(quote!(::std::string::String::from(::core::stringify!(#ty)))),
            _ => None,
        });
        let types = Vec::from_iter(types);
        let linkage = linkage(&self.function.sig.ident, quote!(TileCodelet), &self.generics, &types, &scalar_types);
        let registration = (!self.generics.params.is_empty()).then(|| quote!(Self::register();));
        quote! {
            #linkage

            #[doc(hidden)]
            pub fn __codelet(#(#scalars: #scalar_types),*) -> #private::TileCodelet {
                #registration
                #private::TileCodelet::new(Self { scalars: (#(#scalars,)*), elements: ::core::marker::PhantomData })
            }
        }
    }

    /// The body of `TileDefinition::run`.
    fn run(&self, call: &Ident) -> TokenStream {
        let [cpu, simd] = ["cpu", "simd"].map(|name| Ident::new(name, Span::mixed_site()));
        let mut views = 0usize..;
        let takes = self.arguments.iter().map(|(name, role)| match role {
            Role::Simd | Role::Scalar { .. } => quote!(),
            Role::Multiplier => quote!(let #name = #call.multiplier();),
            Role::Point(_) => quote!(let #name = #call.point();),
            Role::Scratch { element: Some(element), .. } => quote!(let #name = #call.scratch::<#element>();),
            Role::Scratch { element: None, .. } => quote!(let #name = #call.packed();),
            Role::View { element, writes } => {
                let index = views.next();
                match writes {
                    true => quote! {
                        let mut #name = #call.output(#index);
                        let #name = #call.write::<#element>(#index, &mut #name);
                    },
                    false => quote!(let #name = #call.read::<#element>(#index);),
                }
            }
        });
        let takes = Vec::from_iter(takes);
        let scalars = self.bind_scalars();
        let name = &self.function.sig.ident;
        let passed = self.arguments.iter().map(|(name, role)| if matches!(role, Role::Simd) { &simd } else { name });
        let outcome = quote!(::tilewright::__private::with_simd!(#cpu, |#simd| #name(#(#passed),*)));
        let outcome = match self.function.sig.output {
            ReturnType::Default => quote!(#outcome; ::core::result::Result::Ok(())),
            ReturnType::Type(..) => outcome,
        };
        quote!(#scalars #(#takes)* let #cpu = #call.cpu(); #outcome)
    }

    /// The methods of `TileDefinition`.
    fn definition(&self, options: &Options) -> TokenStream {
        let private = quote!(::tilewright::__private);
        let [call, extents] = ["call", "extents"].map(|name| Ident::new(name, Span::mixed_site()));
        let text = self.function.sig.ident.to_string();
        let overwrites = options.overwrites.is_some();
        let parameters = self.views().map(|(name, element, writes)| {
            let (name, dtype) = (name.to_string(), dtype(element));
            quote!(#private::SliceParameter { name: #name, dtype: #dtype, writes: #writes })
        });
        let views = self.views().enumerate().map(|(index, (name, ..))| quote!(let #name = #extents[#index];));
        let sizes = self.arguments.iter().filter_map(|(_, role)| {
            let Role::Scratch { element, size } = role else { return None };
            let dtype = element.map_or(quote!(#private::DType::F32), dtype);
            let [rows, columns] = &**size;
            Some(quote!(#private::ScratchSize::new(#dtype, #rows, #columns)))
        });
        let (scalars, scalar_types) = self.scalars();
        let probes = scalar_types.iter().copied().map(probe);
        let bind_scalars = self.bind_scalars();
        let derivative = match &options.derivative {
            Some(path) => quote_spanned! {path.span()=>
                let (#(#scalars,)*) = ::core::clone::Clone::clone(&self.scalars);
                ::core::option::Option::Some(#path::__codelet(#(#scalars),*))
            },
            None => quote!(::core::option::Option::None),
        };
        let run = self.run(&call);
        let rank = self.rank().map_or(quote!(None), |rank| quote!(Some(#rank)));
        quote! {
            fn name(&self) -> &'static str {
                #text
            }

            fn views(&self) -> ::std::vec::Vec<#private::SliceParameter> {
                ::std::vec![#(#parameters),*]
            }

            fn rank(&self) -> ::core::option::Option<usize> {
                ::core::option::Option::#rank
            }

            fn overwrites(&self) -> bool {
                #overwrites
            }

            fn scratch(&self, #extents: &[#private::Extent]) -> ::std::vec::Vec<#private::ScratchSize> {
                #bind_scalars
                #(#views)*
                ::std::vec![#(#sizes),*]
            }

            fn run(&self, #call: &mut #private::Call<'_>) -> #private::Result {
                #run
            }

            fn derivative(&self) -> ::core::option::Option<#private::TileCodelet> {
                #derivative
            }

            fn identity(&self) -> #private::Identity {
                Self::__LINKED.0()
            }

            fn scalars(&self) -> ::core::option::Option<::std::vec::Vec<::std::vec::Vec<u8>>> {
                use #private::{Storable as _, Unstorable as _};
                let (#(#scalars,)*) = &self.scalars;
                #private::all_stored([#(#probes.encode(#scalars)),*])
            }
        }
    }

    /// `call` and `update`.
    fn graph_methods(&self) -> TokenStream {
        let private = quote!(::tilewright::__private);
        let grid = Ident::new("grid", Span::mixed_site());
        let point = self.rank();
        let rank = point.map_or(quote!(__RANK), |rank| quote!(#rank));
        let rank_parameter = point.is_none().then(|| quote!(const __RANK: usize));
        let shape = |name: &Ident| format_ident!("__Shape_{name}");
        let parameters = |is_update: bool| {
            let parameter = |(name, role): &(Ident, Role<'_>)| match role {
                Role::View { writes: true, .. } if !is_update => {
                    let shape = shape(name);
                    Some(quote!(#name: ::tilewright::tile::ResultBlocks<'_, #shape, #rank>))
                }
                Role::View { element, .. } => Some(quote!(#name: ::tilewright::tile::Blocks<'_, #element, #rank>)),
                Role::Scalar { ty, .. } => Some(quote!(#name: #ty)),
                _ => None,
            };
            Vec::from_iter(self.arguments.iter().filter_map(parameter))
        };
        let [of_call, of_update] = [false, true].map(parameters);
        let (results, elements): (Vec<_>, Vec<_>) =
            self.views().filter(|(_, _, writes)| *writes).map(|(name, element, _)| (name, element)).unzip();
        let shapes = Vec::from_iter(results.iter().copied().map(shape));
        let views = self.views().map(|(name, ..)| name);
        let scalars = self.scalars().0;
        let arguments =
            quote!(Self::__codelet(#(#scalars),*), #grid, ::std::vec![#(::core::convert::Into::into(#views)),*]);
        quote! {
            /// Calls the codelet at each point of a grid, and gives a new tensor for each of its `ViewMut`.
            #[track_caller]
            #[allow(unused_parens, non_camel_case_types)]
            pub fn call<#(#shapes: ::tilewright::Shape,)* #rank_parameter>(
                #grid: [usize; #rank],
                #(#of_call),*
            ) -> (#(::tilewright::Tensor<#elements, #shapes>),*) {
                let [#(#results),*] = #private::call_tiles(#arguments);
                (#(#private::typed(#results)),*)
            }

            /// As `call`, where each `ViewMut` is a block of a variable, which keeps what the codelet does not write.
            #[track_caller]
            pub fn update<#rank_parameter>(#grid: [usize; #rank], #(#of_update),*) {
                let [] = #private::call_tiles(#arguments);
            }
        }
    }
}

/// Removes the attributes that only this macro knows.
pub fn remove_sizes(signature: &mut syn::Signature) {
    for argument in &mut signature.inputs {
        if let FnArg::Typed(argument) = argument {
            argument.attrs.retain(|attribute| !attribute.path().is_ident("size"));
        }
    }
}

pub fn expand(function: &ItemFn, options: &Options) -> Result<TokenStream> {
    let codelet = Codelet::parse(function)?;
    let visibility = &function.vis;
    let name = &function.sig.ident;
    let (parameters, arguments, bounds) = codelet.generics.split_for_impl();
    let type_names = codelet.generics.type_params().map(|parameter| &parameter.ident);
    let scalar_types = codelet.scalars().1;
    let [constructor, graph_methods, definition] =
        [codelet.constructor(), codelet.graph_methods(), codelet.definition(options)];
    let doc = format!("The ways to put the codelet `{name}` in a graph.");
    let submission = submission(name, &codelet.generics);
    let mut function = inlined(function);
    remove_sizes(&mut function.sig);
    Ok(quote! {
        #submission

        #[allow(clippy::too_many_arguments)]
        #function

        #[doc = #doc]
        #[allow(non_camel_case_types, dead_code)]
        #visibility struct #name #arguments {
            scalars: (#(#scalar_types,)*),
            elements: ::core::marker::PhantomData<(#(#type_names,)*)>,
        }

        #[allow(dead_code, clippy::too_many_arguments, clippy::let_unit_value)]
        impl #parameters #name #arguments #bounds {
            #constructor

            ::tilewright::__private::in_graphs! { #graph_methods }
        }

        #[allow(unused_imports, unused_variables, clippy::needless_borrow, clippy::let_unit_value, clippy::unit_arg)]
        impl #parameters ::tilewright::__private::TileDefinition for #name #arguments #bounds {
            #definition
        }
    })
}
