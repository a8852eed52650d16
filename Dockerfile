# tests/kubernetes runs each RUN line below as it stands, so keep them free of a builder's own features.
FROM rust:1.95-bookworm AS build
ARG ROOTFS=/rootfs
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin redoubt

# The image is the binary, the C libraries that it links, the CA roots and a user. Time zones are in the binary.
RUN install -D target/release/redoubt "$ROOTFS/usr/local/bin/redoubt" \
 && ldd target/release/redoubt | grep -o '/[^ ]*' | xargs -I{} install -D {} "$ROOTFS{}" \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$ROOTFS/etc/ssl/certs/ca-certificates.crt" \
 && install -D -m 644 LICENSE "$ROOTFS/usr/share/doc/redoubt/LICENSE" \
 && install -d -m 1777 "$ROOTFS/tmp" "$ROOTFS/var/tmp" \
 && install -d "$ROOTFS/var/lib" "$ROOTFS-data" \
 && echo 'redoubt:x:65532:65532::/var/lib/redoubt:' > "$ROOTFS/etc/passwd" \
 && echo 'redoubt:x:65532:' > "$ROOTFS/etc/group" \
 && echo 'hosts: files dns' > "$ROOTFS/etc/nsswitch.conf"

FROM scratch
LABEL org.opencontainers.image.title=redoubt org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /rootfs/ /
COPY --from=build --chown=65532:65532 /rootfs-data/ /var/lib/redoubt/
ENV PATH=/usr/local/bin
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 7420
ENTRYPOINT ["/usr/local/bin/redoubt"]
CMD ["serve", "--listen", "0.0.0.0:7420", "--data-dir", "/var/lib/redoubt"]
