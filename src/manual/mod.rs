//! The manual. Begin with the [`guide`].

// `pinloop-actors` includes this file too, and runs the pages' programs, since they use both crates.
macro_rules! pages {
    ($($module:ident $file:literal)*) => {$(
        #[doc = include_str!(concat!("../../docs/", $file, ".md"))]
        #[doc = include_str!("links.html")]
        pub mod $module {}
    )*};
}

pages! {
    architecture "architecture"
    r#async "async"
    backpressure "backpressure"
    cluster "cluster"
    coming_from "coming-from"
    contributing "contributing"
    diagnosis "diagnosis"
    entities "entities"
    guarantees "guarantees"
    guide "guide"
    operations "operations"
    performance "performance"
    pipelines "pipelines"
    recipes "recipes"
    testing "testing"
    web "web"
}
