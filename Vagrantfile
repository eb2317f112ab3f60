# A Debian 12 machine in which `make demo` and `make test` run:
#
#   vagrant up
#   vagrant ssh -c 'cd /vagrant && make demo'

Vagrant.configure("2") do |config|
  config.vm.box = "debian/bookworm64"
  config.vm.hostname = "xdplimit"
  config.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__exclude: ["bin/", "dist/", ".cache/"]

  %w[virtualbox libvirt].each do |provider|
    config.vm.provider provider do |machine|
      machine.cpus = 2
      machine.memory = 4096
    end
  end

  # Debian 12's own Go is too old.
  config.vm.provision "shell", env: { "GO_VERSION" => "1.26.8" }, inline: <<~'SHELL'
    set -euo pipefail
    /vagrant/scripts/install-packages ca-certificates curl git make
    rm -rf /usr/local/go
    curl -fsSL "https://go.dev/dl/go$GO_VERSION.linux-amd64.tar.gz" | tar -xz -C /usr/local
    ln -sf /usr/local/go/bin/go /usr/local/go/bin/gofmt /usr/local/bin/
  SHELL
end
