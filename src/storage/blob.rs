//! Google Cloud Storage and Azure Blob, through `object_store` with its own retries and timeouts switched off.
//!
//! Credentials in the URI shut out the environment's, and with them the instance-metadata service.

use std::ops::Range;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::azure::{MicrosoftAzure, MicrosoftAzureBuilder, split_sas};
use object_store::client::HttpError;
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{Attribute, Attributes, ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use secrecy::ExposeSecret;

use super::fault::{Fault, Kind, causes};
use super::location::{AzureOptions, Bucket, GcsOptions};
use super::service::{Content, Page, Receipt, Requests};
use crate::error::{Error, Result};

pub struct BlobClient<S> {
    store: S,
    storage_class: Option<String>,
    /// An option for new objects that the library cannot send. Writing without it would be a silent surprise.
    unsupported: Option<&'static str>,
}

pub fn gcs(bucket: &Bucket, options: &GcsOptions) -> Result<BlobClient<GoogleCloudStorage>> {
    let mut builder = match &options.credentials_file {
        Some(file) => GoogleCloudStorageBuilder::new().with_application_credentials(file),
        // That is an emulator, and the machine's own token must not travel in the clear.
        None if is_plain_http(bucket) => {
            GoogleCloudStorageBuilder::new().with_bearer_token("").with_skip_signature(true)
        }
        None => GoogleCloudStorageBuilder::from_env(),
    };
    if let Some(endpoint) = &bucket.endpoint {
        // Upstream's endpoint is that of the JSON API; the XML API is at the root of the same host.
        builder = builder.with_base_url(endpoint.as_str().trim_end_matches('/').trim_end_matches("/storage/v1"));
    }
    let builder = builder.with_bucket_name(&bucket.name).with_client_options(client(bucket)).with_retry(no_retry());
    let store = builder.build().map_err(|error| {
        // The JSON parser's words can quote the key.
        let unreadable = causes(&error).find_map(|cause| cause.downcast_ref::<std::io::Error>());
        let why = unreadable.map_or("it is not the JSON key of a service account or a user".into(), |e| e.to_string());
        let file = options.credentials_file.as_deref().unwrap_or("Google's default credentials file");
        Error::invalid("storage", format!("cannot use {file}: {why}"))
    })?;
    let unsupported = options.predefined_acl.as_ref().map(|_| "predefined-acl");
    Ok(BlobClient { store, storage_class: options.storage_class.clone(), unsupported })
}

pub fn azure(bucket: &Bucket, options: &AzureOptions) -> Result<BlobClient<MicrosoftAzure>> {
    let invalid = |cause: &str| Error::invalid("storage", cause);
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let account = options.account_name.clone().or_else(|| variable("AZURE_STORAGE_ACCOUNT"));
    let account = account.ok_or_else(|| invalid("give account-name, or set AZURE_STORAGE_ACCOUNT"))?;
    // It becomes part of a host name.
    if !account.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(invalid("an Azure account's name has only letters and digits"));
    }
    let mut builder = if let Some(token) = &options.sas_token {
        let pairs = split_sas(token.expose_secret()).map_err(|_| invalid("sas-token is not a SAS token"))?;
        MicrosoftAzureBuilder::new().with_sas_authorization(pairs)
    } else if let Some(key) = &options.account_key {
        MicrosoftAzureBuilder::new().with_access_key(key.expose_secret())
    } else if ["AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_CLIENT_SECRET"].map(variable).iter().all(Option::is_some) {
        MicrosoftAzureBuilder::from_env().with_credential_type("client_secret")
    } else if let Some(key) = variable("AZURE_STORAGE_KEY") {
        MicrosoftAzureBuilder::new().with_access_key(key)
    } else {
        MicrosoftAzureBuilder::from_env()
    };
    if let Some(endpoint) = &bucket.endpoint {
        builder = builder.with_endpoint(endpoint.as_str().trim_end_matches('/').to_owned());
    }
    let customer_key = options.encryption_key.as_ref().map(|key| key.expose_secret().to_owned());
    if let Some(key) = customer_key.or_else(|| variable("AZURE_ENCRYPTION_KEY")) {
        // Upstream takes the key's 32 bytes as they are.
        builder = builder.with_encryption_key(if key.len() == 32 { BASE64_STANDARD.encode(key) } else { key });
    }
    let builder = builder.with_account(account).with_container_name(&bucket.name);
    let store = builder.with_client_options(client(bucket)).with_retry(no_retry()).build().map_err(|_| {
        invalid("the Azure account key must be base64, and an encryption key 32 bytes, as they are or in base64")
    })?;
    let scope = options.encryption_scope.as_ref().map(|_| "encryption-scope");
    let tier = options.access_tier.as_ref().map(|_| "access-tier");
    Ok(BlobClient { store, storage_class: None, unsupported: scope.or(tier) })
}

fn is_plain_http(bucket: &Bucket) -> bool {
    bucket.endpoint.as_ref().is_some_and(|endpoint| endpoint.scheme() == "http")
}

fn client(bucket: &Bucket) -> ClientOptions {
    ClientOptions::new().with_allow_http(is_plain_http(bucket)).with_timeout_disabled().with_connect_timeout_disabled()
}

fn no_retry() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

impl<S> BlobClient<S> {
    fn new_object(&self) -> Result<Attributes, Fault> {
        if let Some(option) = self.unsupported {
            return Err(Fault::new(Kind::Refused, format!("{option} cannot be sent; make it the store's default")));
        }
        Ok(self.storage_class.iter().map(|class| (Attribute::StorageClass, class.clone())).collect())
    }
}

#[async_trait]
impl<S: ObjectStore + PaginatedListStore + MultipartStore> Requests for BlobClient<S> {
    async fn list(&self, prefix: &str, page_token: Option<String>) -> Result<Page, Fault> {
        let options = PaginatedListOptions { page_token, ..Default::default() };
        let prefix = Some(prefix).filter(|prefix| !prefix.is_empty());
        let page = self.store.list_paginated(prefix, options).await.map_err(classify)?;
        let objects = page.result.objects.into_iter().map(|object| (object.location.into(), object.size));
        Ok(Page { objects: objects.collect(), token: page.page_token })
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Content, Fault> {
        let options = GetOptions { range: range.map(Into::into), ..Default::default() };
        let reply = self.store.get_opts(&path(key)?, options).await.map_err(classify)?;
        let (size, start, etag) = (reply.meta.size, reply.range.start, reply.meta.e_tag.clone());
        Ok(Content { size, start, etag, body: reply.into_stream().map_err(classify).boxed() })
    }

    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), Fault> {
        self.store.put_opts(&path(key)?, bytes.into(), self.new_object()?.into()).await.map(drop).map_err(classify)
    }

    async fn delete(&self, key: &str) -> Result<(), Fault> {
        self.store.delete(&path(key)?).await.map_err(classify)
    }

    async fn start_upload(&self, key: &str) -> Result<String, Fault> {
        self.store.create_multipart_opts(&path(key)?, self.new_object()?.into()).await.map_err(classify)
    }

    async fn put_part(&self, key: &str, upload: &str, index: usize, bytes: Bytes) -> Result<Receipt, Fault> {
        let part = self.store.put_part(&path(key)?, &upload.to_owned(), index, bytes.into()).await;
        Ok(Receipt { id: part.map_err(classify)?.content_id, crc32: None })
    }

    async fn finish_upload(&self, key: &str, upload: &str, parts: &[Receipt]) -> Result<(), Fault> {
        let parts = parts.iter().map(|part| PartId { content_id: part.id.clone() }).collect();
        self.store.complete_multipart(&path(key)?, &upload.to_owned(), parts).await.map(drop).map_err(classify)
    }

    async fn abort_upload(&self, key: &str, upload: &str) -> Result<(), Fault> {
        self.store.abort_multipart(&path(key)?, &upload.to_owned()).await.map_err(classify)
    }
}

fn path(key: &str) -> Result<Path, Fault> {
    Path::parse(key).map_err(|error| Fault::new(Kind::Refused, error.to_string()))
}

fn classify(error: object_store::Error) -> Fault {
    // The library keeps the type that holds a reply to itself, and its variants lose the status of a listing.
    let reply = causes(&error).last().map(ToString::to_string).unwrap_or_default();
    // Azure's delete is a batch of one, whose parts word their status differently.
    let status = reply
        .split_once("status code: ")
        .or_else(|| reply.rsplit_once("(code: "))
        .and_then(|(_, rest)| rest.get(..3)?.parse().ok());
    if let Some(status) = status {
        let element = |name| Some(reply.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
        return Fault::from_reply(status, element("Code"), element("Message"));
    }
    let mut fault = Fault::from_transport(&error);
    if !causes(&error).any(|cause| cause.is::<HttpError>()) {
        fault.kind = Kind::Refused;
    }
    fault
}
