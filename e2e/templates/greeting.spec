Name: greeting
Version: 1
Release: 1
Summary: One file, to show that a package was installed
License: Apache-2.0
BuildArch: noarch

%description
One file, to show that a package was installed.

%install
mkdir -p %{buildroot}/usr/share
echo packaged >%{buildroot}/usr/share/packaged

%files
/usr/share/packaged
