export PROJECT=vision
case $- in
    *i*) ;;
    *) return ;;
esac
date >> ~/logins.txt
