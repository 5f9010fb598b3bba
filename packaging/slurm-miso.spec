# `make rpm` gives miso_version, miso_release and miso_python.

# The libraries come as wheels, which are already stripped, and are private to this package.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global __provides_exclude_from ^%{_libdir}/
%global __requires_exclude_from ^%{_libdir}/slurm-miso/

Name:           slurm-miso
Version:        %{miso_version}
Release:        %{miso_release}%{?dist}
Summary:        MIG slices for Slurm jobs, cut on demand and sized by measured speed
# The plugin is compiled against Slurm's headers. Each library's licence is in its dist-info folder.
License:        MIT AND GPL-2.0-or-later AND Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND PSF-2.0
Source0:        %{name}-%{version}.tar.gz
BuildRequires:  gcc
BuildRequires:  %{miso_python}
BuildRequires:  slurm-devel
Requires:       %{miso_python}
Requires:       libstdc++.so.6()(64bit)

%description
Installing the package changes nothing in Slurm, and starts no service:
"slurm-miso install" does that. Build the package again for each new
release of Slurm, which loads only a plugin that was compiled for it.

%prep
%setup -q

%build

%install
PYTHON=%{_bindir}/%{miso_python} packaging/stage.sh %{buildroot} %{_libdir} %{_libdir}/slurm

%preun -f %{_sourcedir}/before-removal.sh

%files
%license LICENSE
%doc README.md CHANGELOG.md
%{_bindir}/slurm-miso
%{_libdir}/slurm-miso/
%{_libdir}/slurm/spank_slurm_miso.so
%{_datadir}/bash-completion/completions/slurm-miso
%{_mandir}/man1/slurm-miso*.1.gz
